"""Has each step's logits read as the model gives them, and says whose a row is."""

from collections.abc import Callable
from typing import Any

from kvcanary.engine._check import Check
from kvcanary.engine._fuse import Fuse
from kvcanary.engine._hooks import Hooks

Original = Callable[..., Any]


def unread_logits(runner: Any) -> list[str]:
    return [] if runner.batch_sharder is None else ["logits, since sampling is sharded"]


class _Rows:
    """One step's. The sampler's counts are read only after a finding."""

    __slots__ = ("inputs", "rejected", "sampled")
    sampled: Any
    rejected: Any

    def __init__(self, inputs: Any) -> None:
        self.inputs = inputs

    def owner(self, row: int) -> tuple[str, int] | None:
        """A request has a row for each token that it keeps, then one for each rejected draft."""
        inputs, counts = self.inputs, zip(self.sampled.tolist(), self.rejected.tolist(), strict=True)
        for index, (kept, rejected) in enumerate(counts):
            rows = max(kept + rejected, 1)  # an unfinished prefill has one that is not used
            if row < kept:
                drafts = inputs.num_draft_tokens_per_req
                length = int(inputs.seq_lens_cpu_upper_bound[index])
                return inputs.req_ids[index], length - (0 if drafts is None else int(drafts[index]))
            if row < rows:
                break
            row -= rows
        return None


class LogitsWatch:
    def __init__(self, runner: Any, hooks: Hooks, fuse: Fuse) -> None:
        self.check: Check | None = None
        """That of the forward whose tokens are sampled next."""
        self._fuse = fuse
        self._rows: _Rows | None = None
        if not runner.is_pooling_model and runner.batch_sharder is None:
            hooks.wrap(runner, "sample", self._sample)
            hooks.wrap(runner.model_state, "compute_sample_logits", self._compute)

    def _sample(self, original: Original, hidden: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._rows = rows = _Rows(inputs)
        try:
            result = original(hidden, inputs, *args, **kwargs)
        finally:
            self.check = self._rows = None
        _, rows.sampled, rows.rejected = result
        return result

    def _compute(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """They are read before any mask, which may leave no token."""
        logits = original(*args, **kwargs)
        if self.check is not None and (rows := self._rows) is not None:
            self._fuse.run(self.check.read_logits, logits, rows.owner)
        return logits
