"""A vLLM engine that a test steps by hand, and damages between steps. promises.py describes the interface."""

import contextlib
import itertools
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import torch

from promises import PAGE, Answer
from vllm_engine.environment import ON_GPU, OPTIONS


def _attention_caches(worker, group):
    runner = worker.model_runner
    if ON_GPU:
        torch.cuda.synchronize()
    layers = runner.compilation_config.static_forward_context
    return [layers[name].kv_cache for name in runner.kv_cache_config.kv_cache_groups[group].layer_names]


def _pages(worker, cache, block):
    count = len(cache) // worker.model_runner.kv_cache_config.num_blocks
    return cache[block * count : (block + 1) * count]


@torch.inference_mode()
def _overwrite(worker, block, group, rank, seed):
    worker.overwritten = []
    for cache in _attention_caches(worker, group) if worker.rank == rank else ():
        pages = _pages(worker, cache, block)
        worker.overwritten.append((pages, pages.clone()))
        noise = torch.randn(pages.shape, generator=torch.Generator().manual_seed(seed)) * 8
        pages.copy_(noise.to(torch.float8_e4m3fn).view(torch.uint8) if cache.dtype == torch.uint8 else noise)


@torch.inference_mode()
def _undo(worker):
    for pages, before in worker.overwritten:
        pages.copy_(before)


@torch.inference_mode()
def _spoil_row(worker, block, group):
    # In every layout, a page ends with values of its last token.
    _pages(worker, _attention_caches(worker, group)[0], block)[-1, ..., -1, -8:] = 3e4


class Engine:
    can_retire = True

    def __init__(self, model, mode, *, scrub=True, **options):
        # A plugin is loaded once in a process, so it is on for that. Each engine then reads its own mode.
        with mock.patch.dict(os.environ, KVCANARY="heal"):
            from vllm import LLM
            from vllm.plugins import load_general_plugins

            load_general_plugins()
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "events.jsonl")
        defaults = {
            "dtype": "float32",
            "max_model_len": 256,
            "max_num_seqs": 8,
            "max_num_batched_tokens": 256,
            "block_size": PAGE,
            "enable_prefix_caching": True,
            "kv_cache_memory_bytes": 2**23,
        }
        with (
            mock.patch.dict(os.environ, KVCANARY=mode, KVCANARY_LOG=str(self._log)),
            contextlib.nullcontext()
            if scrub
            else mock.patch("kvcanary.engine._rank._default_period", return_value=None),
        ):
            self.llm = LLM(model, **OPTIONS | defaults | options)
        self.core = self.llm.llm_engine.engine_core.engine_core
        self.scheduler = self.core.scheduler
        self._serial, self._seeds = itertools.count(), itertools.count()
        self._ids, self._tables = {}, {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.llm.llm_engine.engine_core.shutdown()
        self._folder.cleanup()

    def generate(self, prompts, new_tokens, *, stop_token=None, each_turn=None, extras=None, **sampling):
        """`extras` has, by name, more for a request's prompt, such as its salt, and for `add_request`."""
        from vllm import SamplingParams

        engine, serial = self.llm.llm_engine, next(self._serial)
        params = SamplingParams(
            **{"temperature": 0, "ignore_eos": True, "detokenize": False} | sampling,
            max_tokens=new_tokens,
            stop_token_ids=None if stop_token is None else [stop_token],
        )
        answers = {name: Answer() for name in prompts}
        for name, tokens in prompts.items():
            extra = dict((extras or {}).get(name, {}))
            lora = extra.pop("lora", None)
            prompt = {"prompt_token_ids": tokens, **extra}
            self._ids[name] = engine.add_request(f"{serial}/{name}", prompt, params, lora_request=lora)
        for turn in range(2000):
            if not engine.has_unfinished_requests():
                return answers
            for output in engine.step():
                answer, completion = answers[output.request_id.split("/")[1]], output.outputs[0]
                answer.turns += [turn] * (len(completion.token_ids) - len(answer.tokens))
                answer.tokens, answer.failed = list(completion.token_ids), completion.finish_reason == "error"
                answer.cached, answer.text = output.num_cached_tokens, completion.text
            self._remember_tables(prompts)
            if each_turn:
                each_turn()
        raise AssertionError("the engine makes no progress")

    def _remember_tables(self, names):
        for name in names:
            if any(tables := self.scheduler.kv_cache_manager.get_block_ids(self._ids[name])):
                self._tables[name] = tables

    def computed(self, name):
        request = self.scheduler.requests.get(self._ids[name])
        return request.num_computed_tokens if request else 0

    def page(self, name, position, group=0):
        size = self.scheduler.kv_cache_config.kv_cache_groups[group].block_size
        return self._tables[name][group][position // size]

    def overwrite(self, page, *, group=0, rank=0):
        self.core.collective_rpc(_overwrite, args=(page, group, rank, next(self._seeds)))
        return lambda: self.core.collective_rpc(_undo)

    def spoil_row(self, page, *, group=0):
        self.core.collective_rpc(_spoil_row, args=(page, group))

    def abort(self, name):
        self.llm.llm_engine.abort_request([self._ids[name]], internal=True)

    def flush(self):
        assert self.llm.reset_prefix_cache()

    def break_guard(self):
        return mock.patch("kvcanary.engine._rank.RankGuard.begin", side_effect=ZeroDivisionError("ours"))

    def stats(self):
        return self.scheduler.kvcanary.findings.stats()

    def events(self, kind):
        lines = map(json.loads, self._log.read_text().splitlines())
        return [line for line in lines if line["event"] == kind]
