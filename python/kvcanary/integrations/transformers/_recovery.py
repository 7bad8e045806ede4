"""Taking a request out of the engine, to queue it again or to fail it."""

import copy
from typing import Any

from kvcanary.integrations.transformers._layout import engine_class


def host_buffers(processor: Any) -> list[Any]:
    """One for each step that can be in flight."""
    io = processor.inputs_and_outputs
    return [pair.host_io for pair in io.io_pairs] if processor.use_async_batching else [io]


def drop_tokens_in_flight(processor: Any, request_id: str) -> None:
    for buffers in host_buffers(processor):
        for entry in buffers.requests_in_batch:
            if entry.state.request_id == request_id:
                entry.state._status = engine_class("requests.RequestStatus").FINISHED
        # The next step would take the dropped token as an input. The other requests' are found by their order.
        buffers.req_id_to_new_token_position = {
            object() if name == request_id else name: position
            for name, position in buffers.req_id_to_new_token_position.items()
        }


def without_dropped(scheduled: list[Any], tokens: list[int], logprobs: list[float] | None) -> tuple[Any, ...]:
    """A step's results. Without async batching, the engine does not expect a finished request among them."""
    finished = engine_class("requests.RequestStatus").FINISHED
    sampled = [entry for entry in scheduled if entry.has_new_token]
    kept = [index for index, entry in enumerate(sampled) if entry.state.status != finished]
    return (
        [entry for entry in scheduled if entry.state.status != finished],
        [tokens[index] for index in kept],
        logprobs and [logprobs[index] for index in kept],
    )


def withdraw(processor: Any, request_id: str) -> None:
    """Frees all that the request holds, if the scheduler still has it."""
    scheduler = processor.scheduler
    active, waiting = (
        scheduler.active_requests.get(request_id),
        scheduler.waiting_requests.pop(request_id, None),
    )
    if request_id in scheduler.waiting_requests_order:
        scheduler.waiting_requests_order.remove(request_id)
    if waiting is not None:
        processor.offloading_manager.free_request_cpu_cache(waiting)
    if active is not None:
        scheduler._requests_to_fork[:] = [
            state for state in scheduler._requests_to_fork if state is not active
        ]
        scheduler.finish_request(request_id)
    # The engine waits for a request to finish before it admits any again, and this may have been the last.
    scheduler.block_new_requests = False


def rewound(state: Any, count: int) -> Any:
    """A new state with nothing cached, whose prompt ends with all but the last `count` tokens that it made."""
    prompt_length = state._true_initial_tokens or len(state.initial_tokens)
    earlier = state.initial_tokens[prompt_length:]  # made before a preemption
    made = earlier + state.generated_tokens
    kept = max(len(made) - count, 0)
    past = copy.copy(state)
    past.initial_tokens, past._true_initial_tokens = state.initial_tokens[:prompt_length], 0
    past.generated_tokens, past.logprobs = made[:kept], state.logprobs[:kept]
    if past.max_new_tokens is not None:
        past.max_new_tokens += len(earlier)
    new = past.create_equivalent_initial_request()
    new.created_time = state.created_time
    new._timestamps = state._timestamps[: max(len(state._timestamps) - count, 0)]
    return new


def queue_first(processor: Any, state: Any) -> None:
    processor.scheduler.add_waiting_request(state)
    processor.scheduler.waiting_requests_order.rotate(1)


def fail(processor: Any, state: Any, error: Exception) -> None:
    """Its children that are yet to be forked fail too, since their results are waited for."""
    children = [state.fork(f"{state.request_id}__child#{index}") for index in range(state.num_children)]
    for each in (state, *children):
        processor.output_router.fail_and_deliver(each, error)
