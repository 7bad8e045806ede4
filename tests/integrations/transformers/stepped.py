"""The engine's own loop, let through one pass at a time. promises.py describes the interface."""

import functools
import itertools
import json
import os
import queue
import tempfile
from pathlib import Path
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from integrations.transformers.harness import OLD_LAYOUT, Run, spy
from kvcanary.integrations.transformers import attach
from promises import PAGE, Answer

LAYERS = 3


@functools.cache
def llama(device):
    torch.manual_seed(0)
    sizes = {"vocab_size": 200, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": LAYERS}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    config = AutoConfig.for_model("llama", **sizes, tie_word_embeddings=False)
    return AutoModelForCausalLM.from_config(config).to(device).eval()


class Engine:
    """`peer` is the other rank, if this is the first of two. It is told to do all that this one does."""

    can_retire = False

    def __init__(self, model, mode, *, scrub=True, peer=None, **options):
        self._peer, self._folder = peer, tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "events.jsonl")
        # With no margin every page has its turn before any is used again.
        sizes = {"page": PAGE, "num_blocks": 16, "max_batch_tokens": 288, "safety_margin": 0.0}
        self._run = run = Run(model, {}, **sizes | options).watch()
        self._manager, self._cache = run.manager, run.processor.cache
        self._serial, self._seeds = itertools.count(), itertools.count()
        self._ids, self._tables, self._cached = {}, {}, {}
        self._passes, self._arrivals = queue.SimpleQueue(), queue.SimpleQueue()
        self._runs_freely = self._has_ended = False
        self.guard, self.merges, self._tables_read = None, 0, {}
        if mode != "off":
            with mock.patch.dict(os.environ, KVCANARY_LOG=str(self._log)):
                self.guard = attach(self._manager, on_violation=mode, scrub_period="auto" if scrub else None)
        spy(self._cache, "search_prefix_match", self._match)
        spy(run.processor.inputs_and_outputs, "prepare_batch_tensors", self._count_merges)
        spy(self._manager, "_generation_loop_body", self._wait_for_leave)
        spy(self._manager, "_run_generation_loop", self._loop)
        self._manager.start()
        self._arrivals.get(timeout=60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._tell_peer("stop")
        try:
            self.stop()
        finally:
            self.peer_result = self._hear_peer()

    def stop(self):
        self._runs_freely = True
        self._manager.stop(block=False, keep_for_next_session=True)
        self._wake()
        self._manager.join(0, timeout=60)
        self._manager.model.destroy_cached_continuous_batching_manager()
        self._folder.cleanup()
        if self.guard is not None:
            self.guard.detach()

    def _tell_peer(self, method, *arguments):
        if self._peer is not None:
            self._peer.tell(method, *arguments)

    def _hear_peer(self):
        return self._peer and self._peer.hear()

    def _match(self, original, request_id, tokens):
        self._cached[request_id] = original(request_id, tokens)
        return self._cached[request_id]

    def _count_merges(self, original, *, requests_in_batch, **options):
        for name in (entry.state.request_id for entry in requests_in_batch):
            before, table = self._tables_read.get(name, []), self._run.table(name)
            self.merges += table[: len(before)] != before
            self._tables_read[name] = table[:]
        original(requests_in_batch=requests_in_batch, **options)

    def _wait_for_leave(self, original, *args, **kwargs):
        if not self._runs_freely:
            self._arrivals.put(True)
            self._passes.get()
        return original(*args, **kwargs)

    def _loop(self, original, **options):
        try:
            original(**options)
        finally:
            self._arrivals.put(False)

    def _wake(self):
        (self._manager._has_new_requests if OLD_LAYOUT else self._manager._wake_up_loop).set()
        self._passes.put(None)

    def step(self):
        self._tell_peer("step")
        if not self._has_ended:
            self._wake()
            self._has_ended = not self._arrivals.get(timeout=60)
        self._hear_peer()

    def generate(self, prompts, new_tokens, *, stop_token=None, each_turn=None, streaming=True):
        serial, answers = next(self._serial), {name: Answer() for name in prompts}
        self._open = set(prompts)
        for name, tokens in prompts.items():
            self._ids[name] = f"{serial}/{name}"
            self._manager.add_request(tokens, self._ids[name], new_tokens, streaming, eos_token_id=stop_token)
        names, outputs = {self._ids[name]: name for name in prompts}, self._manager.output_router.output_queue
        for turn in range(2000):
            self.step()
            while not outputs.empty():
                if (name := names.get((output := outputs.get()).request_id)) is None:
                    continue
                answer = answers[name]
                assert name in self._open or not output.is_finished(), "a second final result"
                if output.error is None:
                    assert output.generated_tokens[: len(answer.tokens)] == answer.tokens, (
                        "a token was taken back"
                    )
                    answer.turns += [turn] * (len(output.generated_tokens) - len(answer.tokens))
                    answer.tokens = output.generated_tokens
                answer.failed, answer.cached = (
                    output.error is not None,
                    self._cached.get(output.request_id, 0),
                )
                if output.is_finished():
                    self._open.discard(name)
            if not self._open and not self._run.processor.has_pending_requests():
                return answers
            tables = self._run.allocators()[0].block_table
            self._tables |= {name: tables[id_][:] for id_, name in names.items() if id_ in tables}
            if each_turn:
                self._run.synchronized(each_turn)
        raise AssertionError("the engine makes no progress")

    def computed(self, name):
        state = self._run.processor.scheduler.active_requests.get(self._ids[name])
        return state.position_offset if state else 0

    def page(self, name, position):
        return self._tables[name][position // PAGE]

    def _stored(self, page):
        """The page's keys and values [PAGE, heads, dim], layer by layer."""
        if OLD_LAYOUT:
            tensors = itertools.chain(*zip(self._cache.key_cache, self._cache.value_cache, strict=True))
            return [tensor[page * PAGE : (page + 1) * PAGE] for tensor in tensors]
        allocator = self._run.allocators()[0]
        start = page * allocator.block_physical_stride
        return [rows[start : start + PAGE] for pair in allocator._kv_token_views.values() for rows in pair]

    def overwrite(self, page, rank=0):
        if rank:
            self._tell_peer("overwrite", page)
            return self._hear_peer()
        stored = self._stored(page)
        before, noise = [rows.clone() for rows in stored], torch.Generator().manual_seed(next(self._seeds))

        def fill(values):
            self._run.synchronized(lambda: torch._foreach_copy_(stored, values))

        fill([(torch.randn(rows.shape, generator=noise) * 8).to(rows.device) for rows in stored])
        return lambda: fill(before)

    def spoil_row(self, page):
        self._run.synchronized(lambda: self._stored(page)[1][-1].fill_(3e4))

    def abort(self, name):
        self._manager.cancel_request(self._ids[name])
        self._open.discard(name)

    def break_guard(self):
        return mock.patch("kvcanary.engine._rank.RankGuard.begin", side_effect=ZeroDivisionError("ours"))

    def stats(self):
        return self.guard.stats()

    def events(self, kind):
        lines = map(json.loads, self._log.read_text().splitlines())
        return [line for line in lines if line["event"] == kind]
