"""Lets a test damage a server's cache over vLLM's own /collective_rpc route."""

import torch


class Damage:
    @torch.inference_mode()
    def shuffle_values(self):
        """Every block gets another's bytes, which are ordinary numbers and give fluent text."""
        for cache in self.model_runner.kv_caches:
            cache.copy_(cache.roll(1, dims=0))

    @torch.inference_mode()
    def negate_on_last_rank(self, block):
        if self.rank == self.parallel_config.world_size - 1:
            for cache in self.model_runner.kv_caches:
                cache[int(block)].neg_()
            if self.device.type == "cuda":
                torch.cuda.synchronize()

    def spoil_a_weight_later(self):
        """In the second forward from now: what a remote call changes by itself counts as an update."""
        model, factors = self.model_runner.get_model().model, [-1, 1]

        def spoil(*_):
            if factors:
                model.norm.weight.mul_(factors.pop())

        model.norm.register_forward_pre_hook(spoil)
