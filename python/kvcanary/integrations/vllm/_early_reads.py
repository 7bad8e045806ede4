"""A connector's loads that have no records, and may land during a forward."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kvcanary.engine._landing import Landing
from kvcanary.engine._prefixes import Load, Prefix, slots_of
from kvcanary.engine._rank import RankGuard
from kvcanary.engine._upload import upload
from kvcanary.integrations.vllm._caches import layer_number


class Landings:
    """Of one step. For each group, `numbers` has vLLM's, and `written` the slots that the step itself fills."""

    def __init__(
        self, rank: RankGuard, numbers: Sequence[int], loads: Sequence[Load], written: Sequence[torch.Tensor]
    ) -> None:
        self._rank, self._numbers = rank, numbers
        self._by_group: dict[int, Landing] = {}
        for index, group in enumerate(rank.groups):
            if group.tokens_per_row > 1:  # such a layer does not wait for a connector
                continue
            loaded = np.concatenate(
                [
                    slots_of(group, index, each.prefix, np.arange(each.start, each.prefix.length))
                    for each in loads
                ]
            )
            (slots,) = upload([loaded[loaded >= group.block_slots]], rank.device)  # not the null block
            own = written[index].sort().values  # torch.isin would wait for the device
            slots = slots.masked_fill(
                own[torch.searchsorted(own, slots).clamp_(max=len(own) - 1)] == slots, -1
            )
            self._by_group[index] = Landing(rank, index, slots, "transferred")

    def note(self, name: str) -> None:
        """Right after the connector's wait for the layer of this name."""
        number = layer_number(name)
        for index, landing in self._by_group.items():
            layers = self._rank.groups[index].layers
            views = {
                source: view
                for source, view in layers.get(number, {}).items()
                if f"{source}.".startswith(f"{name}.")
            }
            if views:
                landing.note(list(layers).index(number), views)

    def end(self, arrivals: Sequence[Any]) -> list[Landing]:
        """After the forward's check has begun. Only the requests that start in it can have read the loads."""
        readers = [
            Prefix(
                each.req_id, [each.block_ids[number] for number in self._numbers], each.num_computed_tokens
            )
            for each in arrivals
        ]
        for landing in self._by_group.values():
            landing.end(self._rank.steps, readers)
        return list(self._by_group.values())
