"""The start-up proof that the kernels fire on a device, and only when they should."""

import functools

import torch

from kvcanary import _native
from kvcanary.guard._batch import Batch
from kvcanary.guard._decode import Entry, decode
from kvcanary.guard._memory import allocate
from kvcanary.guard._results import Reason

_PAGE_SIZE = 4
_TOKENS = 6


@functools.cache
def self_test(device: torch.device) -> None:
    """Record a tiny cache, see it pass, damage it, and see that found. Runs once per device, and waits for it."""

    def indices(values: object) -> torch.Tensor:
        return torch.tensor(values, device=device)

    def expect(what: str, batch: Batch, wanted: list[tuple[Reason, int, tuple[str, ...]]]) -> None:
        step = guard.begin(batch, None)
        step.end(True)
        _, ok, _, _ = step.verdict()
        entries: list[Entry] = []
        guard.take(entries)
        got = [(v.reasons, v.slot, v.sources) for v in decode(entries, list(sources), _PAGE_SIZE)]
        if got != wanted or ok == bool(wanted):
            raise RuntimeError(f"kvcanary's self-test failed on {device}: {what} gave {got}, not {wanted}")

    cache = (
        indices([value % 251 for value in range(2 * 2 * _PAGE_SIZE * 48)])
        .to(torch.uint8)
        .view(2, 2, _PAGE_SIZE, 48)
    )
    sources = {"k": cache[0], "v": cache[1]}
    guard = _native.Guard(sources, [], 1, 0, 0, 16, False, True, allocate)
    order = indices(list(range(_TOKENS)))
    table, history = indices([[0, 1]]), order[None].clone()

    def after(cached: int) -> Batch:
        """The step that writes the rest of the tokens."""
        new = order[cached:]
        return Batch(
            block_table=table,
            prefix_lens=indices([cached]),
            query_starts=indices([0, len(new)]),
            tokens=new,
            positions=new,
            slots=new,
            history=history,
        )

    expect("a prefill", after(0), [])
    expect("a healthy cache", after(_TOKENS), [])
    cache[1, 1, 1, 47] = 255
    history[0, 2] = 99
    expect(
        "a changed byte and a wrong token", after(_TOKENS), [(Reason.TOKEN, 2, ()), (Reason.BYTES, 5, ("v",))]
    )
