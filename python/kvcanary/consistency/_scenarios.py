"""The conversations that a check sends, and the order in which it sends them."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ._errors import require_count
from ._server import Ids

COLD, PREFILL_HIT, DECODE_HIT, ABA = KINDS = ("cold", "prefill-hit", "decode-hit", "aba")


def as_ids(name: str, values: Iterable[int]) -> Ids:
    try:
        ids = tuple(map(operator.index, values))
    except TypeError as error:
        raise ValueError(f"{name}: expected a sequence of token ids: {error}") from None
    if ids and min(ids) < 0:
        raise ValueError(f"{name}: expected token ids of at least 0, got {min(ids)}")
    return ids


@dataclass(frozen=True)
class Sample:
    """One conversation. Each suffix adds a turn, whose input is the last input + its output + the suffix.

    The first `prefix_len` input tokens are its prefix. Samples with equal prefixes are one group's branches.
    """

    input_ids: Sequence[int]
    prefix_len: int = 0
    suffixes: Sequence[Sequence[int]] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "input_ids", as_ids("input_ids", self.input_ids))
        object.__setattr__(self, "suffixes", tuple(as_ids("suffixes", suffix) for suffix in self.suffixes))
        require_count("prefix_len", self.prefix_len, 0)
        if not self.input_ids:
            raise ValueError("input_ids: expected at least one token, got none")
        if self.prefix_len > len(self.input_ids):
            raise ValueError(f"prefix_len: expected at most {len(self.input_ids)}, got {self.prefix_len}")

    @property
    def prefix(self) -> Ids:
        return tuple(self.input_ids[: self.prefix_len])


@dataclass(frozen=True)
class Scenario:
    """Samples, and the way to send them: "cold", "prefill-hit", "decode-hit" or "aba".

    `name` is what the report calls it; by default, its kind.
    """

    kind: str
    samples: Sequence[Sample]
    name: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "samples", tuple(self.samples))
        object.__setattr__(self, "name", self.name or self.kind)
        if self.kind not in KINDS:
            raise ValueError(f"kind: expected one of {', '.join(KINDS)}, got {self.kind!r}")
        if not self.samples or not all(isinstance(sample, Sample) for sample in self.samples):
            raise ValueError(f"samples: expected one or more Sample objects, got {self.samples!r:.80}")
        if self.kind == PREFILL_HIT and not any(sample.prefix_len for sample in self.samples):
            raise ValueError("samples: prefill-hit needs a prefix to seed, and every prefix_len is 0")
        if self.kind == DECODE_HIT and not any(sample.suffixes for sample in self.samples):
            raise ValueError("samples: decode-hit needs a second turn, and no sample has a suffix")
        if self.kind == ABA and len(groups_of(self.samples)) < 2:
            raise ValueError("samples: aba needs two groups with different prefixes, got one")


def groups_of(samples: Sequence[Sample]) -> list[list[int]]:
    """Indices of samples, grouped by prefix in order of first appearance."""
    groups: dict[Ids | int, list[int]] = {}
    for index, sample in enumerate(samples):
        groups.setdefault(sample.prefix or index, []).append(index)
    return list(groups.values())


def interleaved(groups: Sequence[Sequence[int]]) -> list[int]:
    """The first branch of each group, then the second, and so on; samples without a sibling last."""
    places = [
        (len(group) == 1, rank, number, index)
        for number, group in enumerate(groups)
        for rank, index in enumerate(group)
    ]
    return [place[-1] for place in sorted(places)]


def visits_of(scenario: Scenario, interleave: bool) -> list[list[int]]:
    """The samples of each pass over the server, in the order of submission. Only aba has more than one."""
    groups = groups_of(scenario.samples)
    passes = [groups]
    if scenario.kind == ABA:
        split = len(groups) - max(1, len(groups) // 4)
        passes = [groups[:split], groups[split:], groups[:split]]
    return [
        interleaved(part) if interleave else sorted(i for group in part for i in group) for part in passes
    ]
