"""From either kind of tree to a plan."""

from collections.abc import Callable
from typing import Any

import torch

from kvcanary import _native
from kvcanary._arguments import expect_integer
from kvcanary.ops import VerifyPlan
from kvcanary.sweep._forest import Forest
from kvcanary.sweep._nodes import MalformedNode, Node
from kvcanary.sweep._walk import walk_whole


class Planner:
    """A tree, and the options that all of its plans share."""

    def __init__(
        self,
        radix_cache: Any,
        window: int,
        window_map: torch.Tensor | None,
        unlocked_only: bool,
        check_tokens: bool,
        device: torch.device | str | None,
    ) -> None:
        expect_integer(window, "swa_window_size", 0)
        if window > 0 and window_map is None:
            raise ValueError(
                "full_to_swa_index_mapping: expected a tensor, as swa_window_size is set, got None"
            )
        self.has_core = hasattr(getattr(radix_cache, "tree_core", None), "walk_for_kv_canary")
        if self.has_core and check_tokens:
            raise ValueError(
                "check_tokens: expected False, as SGLang's tree core does not give out its tokens"
            )
        if not self.has_core and not hasattr(radix_cache, "root_node"):
            got = type(radix_cache).__name__
            raise TypeError(
                f"radix_cache: expected a `root_node` or SGLang's `tree_core`, got a {got} with neither"
            )
        if device is None:
            if getattr(radix_cache, "req_to_token_pool", None) is None:
                raise ValueError("device: expected one, as radix_cache has no req_to_token_pool, got None")
            device = radix_cache.req_to_token_pool.req_to_token.device
        self._cache = radix_cache
        self._window_map = window_map if window > 0 else None
        self._unlocked_only = unlocked_only
        self._check_tokens = check_tokens
        self._device = torch.device(device)

    def whole(self) -> VerifyPlan:
        if self.has_core:
            # The window map is applied in place, which must not reach tensors that a core has kept.
            copy = self._window_map is not None
            return self.from_columns([column.to(self._device, copy=copy) for column in self.walk_core()])
        return self.from_nodes(
            lambda root: walk_whole(root, unlocked_only=self._unlocked_only, check_tokens=self._check_tokens)
        )

    def walk_core(self) -> list[torch.Tensor]:
        """Slots, positions and predecessors."""
        walk = self._cache.tree_core.walk_for_kv_canary(
            unlocked_only=self._unlocked_only, swa_resident_only=False
        )
        return [walk.slot_indices, walk.positions, walk.prev_slot_indices]

    def from_nodes(self, walk: Callable[[Node], Forest]) -> VerifyPlan:
        root = self._cache.root_node
        try:
            return self.from_columns(walk(root).columns())
        except MalformedNode as problem:
            raise problem.named(root) from None

    def from_columns(self, columns: list[torch.Tensor]) -> VerifyPlan:
        """Slots, positions, predecessors and any tokens. The plan takes them as its own, and may change them."""
        slots, positions, previous, *tokens = (column.to(self._device, torch.int64) for column in columns)
        if (table := self._window_map) is not None:
            if isinstance(table, torch.Tensor):
                table = table.to(self._device, torch.int64 if table.dtype == torch.int32 else table.dtype)
            _native.canary_map_slots(slots, table)
            _native.canary_map_slots(previous, table)
        if len(slots) == 0:
            return VerifyPlan.allocate(verify_capacity=1, device=self._device)
        return VerifyPlan(
            verify_slot_indices=slots,
            verify_expected_tokens=tokens[0] if tokens else torch.full_like(slots, -1),
            verify_expected_positions=positions,
            verify_prev_slot_indices=previous,
            verify_num_valid=slots.new_full((1,), len(slots), dtype=torch.int32),
            enable=slots.new_ones(1, dtype=torch.int32),
        )


def build_verify_plan_radix_sweep(
    *,
    radix_cache: object,
    swa_window_size: int = 0,
    full_to_swa_index_mapping: torch.Tensor | None = None,
    unlocked_only: bool = False,
    check_tokens: bool = False,
    device: torch.device | str | None = None,
) -> VerifyPlan:
    """A plan with one entry for each slot in a prefix tree. It holds until the tree next changes.

    Args:
        radix_cache: an object with a `root_node` of Python nodes, or with SGLang's `tree_core`.
        swa_window_size: if positive, slots go through `full_to_swa_index_mapping`.
        unlocked_only: leave out the nodes in use, but not their descendants.
        check_tokens: expect each slot to hold the token in its node's `key`, where there is one.
        device: of the plan. By default, that of `radix_cache.req_to_token_pool.req_to_token`.
    """
    return Planner(
        radix_cache, swa_window_size, full_to_swa_index_mapping, unlocked_only, check_tokens, device
    ).whole()
