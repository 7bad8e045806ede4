"""Carries out a decision on one request, in whatever state the scheduler has it."""

import time
from collections.abc import Sequence
from typing import Any

from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.request import RequestStatus


def can_take_back(scheduler: Any, request: Any) -> bool:
    """Whether tokens that the scheduler has accepted for it can be undone."""
    if request.resumable:  # its next input has been appended
        return False
    if (
        request.is_finished() and request.request_id in scheduler.requests
    ):  # a connector is sending its blocks
        return False
    # With reasoning, we cannot tell how many of them its grammar has seen.
    return not request.use_structured_output or scheduler.structured_output_manager.reasoner_cls is None


def recompute(scheduler: Any, request: Any, unsent: Sequence[Any], tokens_in_flight: int) -> None:
    """Drops what steps in flight will bring and the tokens of the outputs `unsent`, and queues it again."""
    if request.status == RequestStatus.RUNNING:
        scheduler.running.remove(request)
    elif request.is_finished():
        scheduler.requests[request.request_id] = request
        request.status, request.stop_reason = RequestStatus.RUNNING, None
        request.num_in_flight_tokens = tokens_in_flight
        if scheduler.connector is not None:
            scheduler.connector.on_new_request(request)
    if request.status == RequestStatus.RUNNING:
        scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)
    request.drop_stale_output = True
    if count := sum(len(output.new_token_ids) for output in unsent):
        del request._output_token_ids[-count:], request._all_token_ids[-count:]
        request.truncate_block_hashes(scheduler.hash_block_size, scheduler.num_hash_lookahead_tokens)
        if request.use_structured_output:
            request.structured_output_request.grammar.rollback(count)
    for output in unsent:
        request.events[:0] = output.events or ()
        request.prefill_stats = request.prefill_stats or output.prefill_stats


def drop_load(scheduler: Any, request: Any) -> None:
    """For one that waits with a finished load: it gives the blocks up, as if the load had failed, and computes them."""
    request.num_computed_tokens = 0
    scheduler._refresh_queued_workload(request)
    scheduler.failed_recving_kv_req_ids.add(request.request_id)


def fail(scheduler: Any, request: Any) -> Any:
    """Ends it as vLLM ends one whose KV failed to load. Returns the output that says so."""
    scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ERROR)
    return EngineCoreOutput(
        request_id=request.request_id,
        new_token_ids=[],
        finish_reason=FinishReason.ERROR,
        events=request.take_events(),
        trace_headers=request.trace_headers,
    )
