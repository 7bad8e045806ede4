import pytest

import canary_calls
import guard_calls as calls
from kvcanary import Guard


@pytest.fixture
def pool(device):
    """Two sources, "k" and "v", of 64 pages of 16 slots."""
    return dict(zip("kv", canary_calls.random_bytes(2, 64, 16, 48, device=device), strict=True))


@pytest.fixture
def guard(pool, device):
    """Pages 1 and 2 hold 20 tokens."""
    guard = Guard(pool, reserved_pages=[0])
    guard.record(calls.prefill(device, [1, 2], 16, 20))
    return guard
