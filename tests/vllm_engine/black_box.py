"""A vLLM server without kvcanary in it, for the commands that see only its HTTP routes."""

import sys

import httpx
import torch

from engines.servers import serve
from vllm_engine.environment import OPTIONS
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


def poison(server, method, *arguments):
    body = {"method": method, "args": list(map(str, arguments))}
    httpx.post(f"{server.url}/collective_rpc", json=body, timeout=60, trust_env=False).raise_for_status()


def vllm_server(model, *, cached_counts=True, **options):
    defaults = {
        "dtype": "bfloat16",
        "block_size": BLOCK,
        "max_model_len": 512,
        "max_num_seqs": 8,
        "kv_cache_memory_bytes": 2**28,
        "worker_extension_cls": "vllm_engine.black_box.Poison",
    }
    flags = [flag(name, value) for name, value in (OPTIONS | defaults | options).items()]
    flags += ["--enable-prompt-tokens-details"] * cached_counts
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model), *flags]
    return serve(command, {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}, "/health")
