"""A benchmark's result, and the table that shows it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """One case. Its target is a `speedup` over the baseline, a `limit_us`, both or neither."""

    case: str
    ours_us: float
    baseline_us: float | None = None
    speedup: float | None = None
    limit_us: float | None = None
    bytes_moved: int | None = None
    note: str = ""

    @property
    def ratio(self) -> float | None:
        return None if self.baseline_us is None else self.baseline_us / self.ours_us

    @property
    def met(self) -> bool:
        fast_enough = self.speedup is None or (self.ratio or 0) >= self.speedup
        return fast_enough and (self.limit_us is None or self.ours_us <= self.limit_us)


def _number(value: float | None, unit: str = "") -> str:
    if value is None:
        return ""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}{unit}"


def _ratio(ratio: float | None) -> str:
    """Near 1, a miss may lie in the third decimal."""
    return f"{ratio:.3f}x" if ratio and 0.95 < ratio < 1.05 else _number(ratio, "x")


def _target(row: Row) -> str:
    parts = [f"{row.speedup:.3g}x" if row.speedup else "", _number(row.limit_us, " us")]
    return ", ".join(filter(None, parts)) + ("" if row.met else " **missed**")


def table(rows: list[Row]) -> str:
    """Markdown, without the columns that no row fills."""
    columns = {
        "case": [row.case for row in rows],
        "baseline, us": [_number(row.baseline_us) for row in rows],
        "kvcanary, us": [_number(row.ours_us) for row in rows],
        "ratio": [_ratio(row.ratio) for row in rows],
        "target": [_target(row) for row in rows],
        "GB/s": [_number(row.bytes_moved and row.bytes_moved / row.ours_us / 1e3) for row in rows],
        "note": [row.note for row in rows],
    }
    filled = [[title, "---", *cells] for title, cells in columns.items() if any(cells)]
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*filled, strict=True))
