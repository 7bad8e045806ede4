"""Lets a test damage a server's cache over vLLM's own /collective_rpc route."""

import torch


class Damage:
    @torch.inference_mode()
    def shuffle_values(self):
        """Every block gets another's bytes, which are ordinary numbers and give fluent text."""
        for cache in self.model_runner.kv_caches:
            cache.copy_(cache.roll(1, dims=0))
