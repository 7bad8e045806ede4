import pytest
import torch

from promises import Promises
from vllm_engine.environment import ON_GPU
from vllm_engine.harness import Engine


class TestVllm(Promises):
    @pytest.fixture(scope="class", params=[False, True], ids=["sync", "async"])
    @classmethod
    def start(cls, request, models):
        def start(mode, *, scrub=True, ranks=1):
            if ON_GPU and torch.cuda.device_count() < ranks:
                pytest.skip(f"needs {ranks} GPUs")
            options = {
                "async_scheduling": request.param,
                "tensor_parallel_size": ranks,
                "num_gpu_blocks_override": 24,
            }
            return Engine(models["llama"], mode, scrub=scrub, **options)

        return start
