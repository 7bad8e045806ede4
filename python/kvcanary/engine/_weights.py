"""One rank's weights and scales: which are sealed, and a Seal that follows updates and sleep."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvcanary.engine._inspector import place_of
from kvcanary.engine._report import BadWeights
from kvcanary.engine._settings import ScrubPeriod
from kvcanary.engine._side_stream import SideStream
from kvcanary.guard._results import Violation
from kvcanary.regions._seal import Seal

_DEFAULT_PERIOD = 1024
_CHECKS_PER_PERIOD = 64  # a check costs the host the same, whatever its share


class Selection(NamedTuple):
    tensors: dict[str, Tensor]
    left_out: int
    """Parameters whose bytes are out of reach, as where a kernel has packed them into memory of its own."""


def _is_readable(tensor: Tensor, device: torch.device) -> bool:
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.device == device
        and tensor.layout == torch.strided
        and not tensor.is_quantized
        and 0 < tensor.nbytes <= tensor.untyped_storage().nbytes()
    )


def select(model: torch.nn.Module, device: torch.device, scales: Collection[str]) -> Selection:
    """The parameters, and the buffers with these names. A forward may write any other buffer, and a workspace."""
    named: dict[str, Tensor] = {
        name: each for name, each in model.named_parameters() if "workspace" not in name
    }
    named |= {name: each for name, each in model.named_buffers() if name.rpartition(".")[2] in scales}
    tensors = {name: each for name, each in named.items() if _is_readable(each, device)}
    return Selection(tensors, len(named) - len(tensors))


class RankWeights:
    """A healthy step never waits. `find` gives the tensors anew after each update, which may replace them."""

    def __init__(self, find: Callable[[], dict[str, Tensor]], rank: int, scrub_period: ScrubPeriod) -> None:
        self._find, self._rank = find, rank
        period = scrub_period if isinstance(scrub_period, int) else _DEFAULT_PERIOD
        self._stride = max(period // _CHECKS_PER_PERIOD, 1)
        self._period, self._forwards = period // self._stride, 0
        self._seal: Seal | None = self._new_seal()
        device = self._seal._device
        self._place, self.nbytes = place_of(device, 0), self._seal.nbytes
        self._beside = SideStream(device)
        self._has_slept = False
        self.are_discarded = False
        """A sleep has dropped their bytes, and neither an update nor a forward has come since."""
        self._damaged: set[str] = set()
        self._untold: list[str] = []

    @property
    def are_damaged(self) -> bool:
        """For good: nothing shows that an update has rewritten the very bytes that were bad."""
        return bool(self._damaged)

    def begin(self, has_arrivals: bool) -> None:
        """Before each forward. Nothing writes to weights, so on a GPU a share of them is hashed beside it.

        Each check covers all scales, so no request starts on one that has changed.
        """
        self._forwards += 1
        if self._seal is None or self._has_slept or (self._forwards % self._stride and not has_arrivals):
            return
        with self._beside:
            self._seal.check()

    def end(self) -> None:
        """After each forward, and before the step whose verdict is to wait for this."""
        self._beside.join()
        if self._seal is None:
            self._seal = self._new_seal()
            self._has_slept = self.are_discarded = False
        elif self._has_slept:
            self.are_discarded = False
            self.wake_up()

    def sleep(self, *, discards: bool = False) -> None:
        """Their memory may be unmapped from now on. The next forward shows that all of it is back."""
        self._has_slept = True
        self.are_discarded |= discards

    def wake_up(self) -> None:
        """When all their memory is back. It audits now, or an update before the next forward would seal damage in."""
        if self.are_discarded:
            return
        if self._seal is not None and self._has_slept:
            self._seal.audit()
            self._note(self._seal.drain())
        self._has_slept = False

    def unseal(self) -> None:
        """Before anything that may change them on purpose. They are sealed again after the next forward."""
        seal, self._seal, self.are_discarded = self._seal, None, False
        if seal is not None and not self._has_slept:
            seal.audit()  # or the new seal would take earlier damage as right
            self._note(seal.drain())

    def news(self) -> BadWeights | None:
        """The tensors that have been found changed since the last call. On any thread."""
        if (seal := self._seal) is not None and seal._has_news():
            self._note(seal.poll())
        if not self._untold:
            return None
        names = [self._untold.pop(0) for _ in range(len(self._untold))]
        return BadWeights(self._rank, self._place.host, self._place.gpu, names)

    def _new_seal(self) -> Seal:
        return Seal(self._find(), scrub_period=self._period, on_violation=lambda _: None)

    def _note(self, violations: list[Violation]) -> None:
        names = {name for violation in violations for name in violation.sources} - self._damaged
        self._untold += sorted(names)
        self._damaged |= names


class Sealed(NamedTuple):
    weights: RankWeights | None
    tensors: int
    unguarded: list[str]


def seal(
    find: Callable[[], Selection],
    rank: int,
    scrub_period: ScrubPeriod,
    obstacle: str | None,
    others: Sequence[str],
) -> Sealed:
    """Nothing is sealed if there is an `obstacle`. `others` names the weights that `find` does not look at."""
    if obstacle:
        return Sealed(None, 0, [f"weights and scales, since {obstacle}"])
    tensors, left_out = find()
    try:
        weights = RankWeights(lambda: find().tensors, rank, scrub_period)
    except (TypeError, ValueError) as error:
        # A tensor that no Seal takes is no reason to leave the cache unguarded.
        return Sealed(None, 0, [f"weights and scales ({error})"])
    unguarded = ["buffers other than the cache's scales"]
    if left_out:
        unguarded.append(f"{left_out} weights that kernels keep in a form of their own")
    return Sealed(weights, len(tensors), [*unguarded, *others])
