from types import TracebackType

from torch import Tensor

from kvcanary import _native
from kvcanary.guard._batch import Batch
from kvcanary.guard._results import Damage, Verdict


def verdict_of(native: _native.Step) -> Verdict:
    step, ok, requests, pages = native.verdict()
    damage = {request: Damage(position, last_good_step) for request, position, last_good_step in requests}
    return Verdict(step=step, ok=ok, requests=damage, pages=frozenset(pages))


class Step:
    """What `Guard.step` returns. Run the forward inside `with`; `done` and `verdict` come after it."""

    __slots__ = ("_audit", "_batch", "_guard", "_native")

    def __init__(self, guard: _native.Guard, batch: Batch, audit: Tensor | None) -> None:
        self._guard, self._batch, self._audit = guard, batch, audit
        self._native: _native.Step | None = None

    def __enter__(self) -> "Step":
        if self._native is not None:
            raise RuntimeError("this step has been entered before: call guard.step for each")
        self._native = self._guard.begin(self._batch, self._audit)
        del self._batch, self._audit
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        native = self._entered()
        native.end(kind is None)
        if kind is not None:
            native.done()

    def done(self) -> None:
        """Call it before the batch's tensors or the cache change again. The stream waits; this thread does not."""
        self._entered().done()

    def verdict(self) -> Verdict:
        """Waits for this step's checks, and for nothing else. Suits any thread.

        For a step in a CUDA graph, it covers every replay since the last verdict was read.
        """
        return verdict_of(self._entered())

    def _entered(self) -> _native.Step:
        if self._native is None:
            raise RuntimeError(
                "this step has not begun: run the forward inside `with guard.step(batch) as step`"
            )
        return self._native
