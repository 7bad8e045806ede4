import pytest

import canary_calls


@pytest.fixture
def pool(device):
    """Two sources, "k" and "v", of 64 pages of 16 slots."""
    return dict(zip("kv", canary_calls.random_bytes(2, 64, 16, 48, device=device), strict=True))
