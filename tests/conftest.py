import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("features", "promises")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "repetitive: launches the same kernels too often for racecheck")
    config.addinivalue_line("markers", "every_isa: also runs with narrower vector instructions")
    config.addinivalue_line("markers", "cuda: needs a GPU")
    config.addinivalue_line("markers", "large: needs gigabytes, or is too slow for compute-sanitizer")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)
