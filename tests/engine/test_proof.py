import pytest
import torch

from kvcanary.engine._proof import writes_land_in

PAGES, SIZE, HEADS, DIM = 4, 4, 4, 2

# The engine keeps [pages, heads, page size, dim]. All but the first have the right shape and the wrong place.
VIEWS = {
    "right": lambda cache: cache.transpose(1, 2),
    "token-major": lambda cache: cache,
    "a copy": lambda cache: cache.transpose(1, 2).clone(),
    "half of the heads": lambda cache: cache.transpose(1, 2)[:, :, :2],
    "one page on": lambda cache: cache.transpose(1, 2)[1:],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", VIEWS)
def test_only_the_right_view_passes_and_the_cache_is_left_as_it_was(device, dtype, name):
    cache = torch.randn(PAGES, HEADS, SIZE, DIM, device=device).to(dtype)
    before = cache.clone()

    def write(slot):
        cache[slot // SIZE, :, slot % SIZE] = 1

    assert writes_land_in([VIEWS[name](cache)], [cache[1:3]], write, first_page=1) == (name == "right")
    assert torch.equal(cache, before)


def test_an_engine_that_stores_nothing_fails(device):
    cache = torch.zeros(PAGES, SIZE, DIM, device=device)
    assert not writes_land_in([cache], [cache[:2]], lambda _: None, first_page=0)
