"""Has each step's logits read as the model gives them, and says whose a row is."""

from typing import Any

from kvcanary.engine._check import Check
from kvcanary.guard._batch import Batch


def read_logits(check: Check, scheduled: Any, inputs: Any, output: Any, batch: Batch) -> None:
    """Of a ScheduleBatch, its ForwardBatch and what the forward has returned."""
    logits = getattr(output.logits_output, "next_token_logits", None)
    if logits is None or inputs.is_prefill_only:
        return
    requests, unfinished, mode = list(scheduled.reqs), scheduled.chunked_req, inputs.forward_mode
    for beam in scheduled.beam_tail.entries if scheduled.beam_tail else ():
        requests += [requests[beam.leader_idx]] * (beam.end - beam.start)
    rows_each = logits.shape[0] // len(requests)  # one for each draft

    def owner(row: int) -> tuple[str, int] | None:
        request = requests[index := row // rows_each]
        if request is unfinished or request.finished():
            return None
        assert batch.query_starts is not None
        computed = 1 if mode.is_target_verify() else int(batch.query_starts.diff()[index])
        return request.rid, int(batch.prefix_lens[index]) + computed

    check.read_logits(logits, owner)
