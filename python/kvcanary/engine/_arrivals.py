"""When and how pages came, if not by a forward. A step notes nothing here."""

from collections.abc import Sequence
from typing import get_args

import torch
from torch import Tensor

from kvcanary.engine._evidence import Origin
from kvcanary.engine._groups import LayerGroup
from kvcanary.guard._results import Reason, Violation

_ORIGINS: tuple[Origin, ...] = get_args(Origin)


class Arrivals:
    """Of one group. Its table is made at the first arrival, on the cache's device, since the page lists are there."""

    def __init__(self, group: LayerGroup) -> None:
        self._count, self._device = len(group.first_view), group.first_view.device
        self._latest: Tensor | None = None
        """For each page, its check and origin. The last cell takes the padding, -1."""

    @torch.inference_mode()
    def note(self, pages: Tensor | slice, origin: Origin, check: int) -> None:
        """`check` is the last that cannot have seen the pages' new bytes differ from their records."""
        if self._latest is None:
            self._latest = torch.zeros(self._count + 1, dtype=torch.int64, device=self._device)
        stamp = check * len(_ORIGINS) + _ORIGINS.index(origin)
        if isinstance(pages, slice):
            self._latest[pages].fill_(stamp)
        else:
            self._latest.index_fill_(0, pages.long().clamp(-1, self._count), stamp)

    def origins(self, violations: Sequence[Violation]) -> list[Origin | None]:
        """Bytes that were written or seen intact after their page came count as computed. Suits any thread."""
        if self._latest is None or not violations:
            return ["computed"] * len(violations)
        pages = torch.tensor([violation.page for violation in violations], device=self._device)
        origins: list[Origin | None] = []
        for violation, stamp in zip(violations, self._latest[pages].tolist(), strict=True):
            check, origin = divmod(stamp, len(_ORIGINS))
            if violation.reasons == Reason.NON_FINITE:  # of bytes that are new in that very check
                is_adopted = (check, _ORIGINS[origin]) == (violation.step, "transferred")
                origins.append("transferred" if is_adopted else "computed")
            elif (violation.last_good_step or 0) > check:
                origins.append("computed")
            else:
                # An arrival after the finding has replaced whatever was noted before.
                origins.append(_ORIGINS[origin] if check < violation.step else None)
        return origins
