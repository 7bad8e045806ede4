import pytest
import torch

from promises import PAGE, Promises
from sglang_engine.environment import CORES, ON_GPU
from sglang_engine.harness import Engine


class TestSglang(Promises):
    @pytest.fixture(
        scope="class", params=[False, True], ids=["plain loop, Python tree", "overlap, Rust tree"]
    )
    @classmethod
    def start(cls, request, models):
        def start(mode, *, scrub=True, ranks=1):
            if ON_GPU and torch.cuda.device_count() < ranks:
                pytest.skip(f"needs {ranks} GPUs")
            options = {"overlap": request.param, "core": CORES[-request.param]}
            return Engine(
                models["llama"], mode, scrub=scrub, tp_size=ranks, max_total_tokens=24 * PAGE, **options
            )

        return start
