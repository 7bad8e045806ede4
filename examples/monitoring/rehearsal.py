"""A vLLM worker extension that damages the cache on request, to rehearse an alert. Never load it in production."""

import torch


class Damage:
    @torch.inference_mode()
    def zero_first_layer(self) -> None:
        self.model_runner.kv_caches[0].zero_()
