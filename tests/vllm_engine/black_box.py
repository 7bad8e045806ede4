"""A vLLM server without kvcanary in it, for the commands that see only its HTTP routes."""

import contextlib
import sys

import httpx
import torch

from engines.servers import serve
from vllm_engine.environment import ON_GPU, OPTIONS
from vllm_engine.test_server import flag

BLOCK = 32


class Poison:
    """A worker extension. Its arguments arrive as text."""

    @torch.inference_mode()
    def copy_block(self, source, target):
        """Both count through the blocks of the last request."""
        blocks = self.model_runner.block_tables.input_block_tables[0][0].tolist()
        for cache in self.model_runner.kv_caches:
            cache[blocks[int(target)]] = cache[blocks[int(source)]]

    @torch.inference_mode()
    def fill_cache(self, value):
        for cache in self.model_runner.kv_caches:
            cache.fill_(float(value))

    def fill_every_hit(self, value):
        """From now on, the first block of each cache hit is overwritten just before it is read."""
        execute = self.model_runner.execute_model

        def execute_after_damage(scheduled, *arguments, **options):
            for request in scheduled.scheduled_new_reqs:
                if request.num_computed_tokens:
                    for cache in self.model_runner.kv_caches:
                        cache[request.block_ids[0][0]] = float(value)
            return execute(scheduled, *arguments, **options)

        self.model_runner.execute_model = execute_after_damage

    def stop_filling(self):
        del self.model_runner.execute_model

    def spare_the_interpreter(self):
        """On a CPU, Triton's interpreter takes most of a step to walk the vocabulary. Torch does it instead."""
        from vllm.v1.worker.gpu.sample import logprob, sampler

        def sample(logits, rows, temperatures, *_, **__):
            noise = -torch.empty(logits.shape).exponential_().log()
            return (logits + noise * (temperatures[rows] > 0)[:, None]).argmax(-1)

        def rank(ranks, logits, _, tokens, *__, **___):
            ranks[:] = (logits >= logits.gather(1, tokens.long().view(-1, 1))).sum(-1)

        sampler.gumbel_sample = sample
        logprob._ranks_kernel.run = rank
        logprob.compute_token_logprobs = lambda logits, ids: (
            logits.float().log_softmax(-1).gather(1, ids.long())
        )


def poison(server, method, *arguments):
    body = {"method": method, "args": list(map(str, arguments))}
    httpx.post(f"{server.url}/collective_rpc", json=body, timeout=60, trust_env=False).raise_for_status()


@contextlib.contextmanager
def vllm_server(model, *, cached_counts=True, **options):
    defaults = {
        "dtype": "bfloat16",
        "block_size": BLOCK,
        "max_model_len": 4096,
        "max_num_seqs": 8,
        "kv_cache_memory_bytes": 2**28,
        "worker_extension_cls": "vllm_engine.black_box.Poison",
    }
    flags = [flag(name, value) for name, value in (OPTIONS | defaults | options).items()]
    flags += ["--enable-prompt-tokens-details"] * cached_counts
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model), *flags]
    environment = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with serve(command, environment, "/health") as server:
        if not ON_GPU:
            poison(server, "spare_the_interpreter")
        yield server
