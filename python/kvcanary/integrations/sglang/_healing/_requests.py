"""What becomes of requests: last outputs that wait for their audit, recomputing, and failing."""

from collections.abc import Iterable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from sglang.srt.constrained.base_grammar_backend import BaseGrammarObject
from sglang.srt.managers.req import LOAD_BACK_REFUSAL_LIMIT
from sglang.srt.managers.req_types import FINISH_ABORT
from sglang.srt.mem_cache.common import release_kv_cache

from kvcanary.integrations.sglang._healing._health import UNFIT

_OUTPUT_LOGPROBS = [
    f"output_{kind}_logprobs_{part}" for kind in ("token", "top", "token_ids") for part in ("val", "idx")
]


@dataclass
class Held:
    request: Any
    tokens: int
    """How many its last step has added."""
    has_media: bool
    """SGLang lets go of them before the audit has ended."""


def _can_roll_back(grammar: Any) -> bool:
    inner = getattr(grammar, "grammar", None)  # a reasoning model's wraps the real one
    grammar = inner if isinstance(inner, BaseGrammarObject) else grammar
    return grammar is None or type(grammar).rollback is not BaseGrammarObject.rollback


def _can_take_back(held: Held) -> bool:
    """Whether the last step has left no trace in the request but its tokens and their logprobs."""
    request, kept = held.request, len(held.request.output_ids) - held.tokens
    return not (
        request.return_hidden_states
        or request.return_sampling_mask
        or request.customized_info
        or held.has_media
        or request.session is not None
        or request.reasoning_tokens > kept
        or (request.return_logprob and kept == 0)
    )


class Requests:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._retirer = scheduler, scheduler.request_retirer
        self.held: dict[str, Held] = {}
        self._retracted: list[Any] = []
        """They are queued once no step is in flight for them. SGLang would take its tokens for new ones."""
        self._leaving: list[Any] = []

    def hold(self, request: Any, tokens: int) -> None:
        request.get_mm_token_counts()  # it keeps them for the reply
        self.held.setdefault(request.rid, Held(request, tokens, request.multimodal_inputs is not None))

    def is_held(self, request: Any) -> bool:
        return (held := self.held.get(request.rid)) is not None and held.request is request

    def release_cache(self, request: Any, *, checkpoint: bool) -> None:
        """All of a held request's release that others wait for."""
        release_kv_cache(request, self._scheduler.tree_cache, checkpoint=checkpoint)
        # If the tree has taken its state's slot, it still names it, and the rest of its release would free it.
        request.kv.mamba_pool_idx = None
        self._retirer.settle_output(request)

    def let_go(self, names: Iterable[str]) -> None:
        if requests := [self.held.pop(name).request for name in list(names)]:
            logprobs = any(request.return_logprob for request in requests)
            self._scheduler.output_streamer.stream_output(requests, logprobs)
            for request in requests:
                self._retirer.release(request, checkpoint=False)

    def can_recompute(self, request: Any) -> bool:
        if request.beam_group is not None or not request.resumable_by_reprefill:
            return False
        return _can_roll_back(request.grammar) and (
            not self.is_held(request) or _can_take_back(self.held[request.rid])
        )

    def recompute(self, request: Any, unprocessed: Iterable[tuple[Any, Any]]) -> None:
        """`unprocessed` has the batch and result of each step whose tokens are yet to be taken."""
        dropped = self.held[request.rid].tokens if self.is_held(request) else 0
        if self._scheduler.still_in_batch(request):
            # The next step's mask is made from these tokens, so a grammar may have accepted them already.
            for batch, result in unprocessed:
                if getattr(result, "output_ids", None) is not None and request in batch.reqs:
                    dropped += len(result.output_ids[batch.reqs.index(request)])
        if request.grammar is not None and dropped:
            request.grammar.rollback(dropped)
            request.grammar.finished = False
        elif request.owner_list is self._scheduler.waiting_queue or request in self._retracted:
            return
        self._retract(request)
        self._retracted.append(request)

    def bypass_cache(self, request: Any) -> None:
        """For one whose bad nodes cannot be evicted, since others have locked them."""
        request.load_back_refusals, request.skip_radix_cache_insert = LOAD_BACK_REFUSAL_LIMIT, True

    def fail(self, request: Any, cause: str, *, is_unfit: bool) -> None:
        if request in self._retracted:
            self._retracted.remove(request)
        self._retract(request)
        kind = UNFIT if is_unfit else "InternalServerError"
        reason = FINISH_ABORT(f"kvcanary: {cause}", HTTPStatus.INTERNAL_SERVER_ERROR, kind)
        self._retirer.abort_retracted(request, reason=reason)

    def abort(self, order: Any) -> None:
        """SGLang looks only in its own lists. These end at their next step."""
        for request in self._retracted + [held.request for held in self.held.values()]:
            if order.matches(request.rid):
                request.request_finish(FINISH_ABORT())

    def tidy(self) -> None:
        """Between steps: SGLang reads a batch's rows by their index while it takes a step's tokens."""
        if self._leaving:
            running, launched = self._scheduler.running_batch, self._scheduler.cur_batch_for_debug
            for batch in [running] if launched is None or launched is running else [running, launched]:
                batch.filter_batch(reqs_to_exclude=self._leaving)
            running.batch_is_full, self._leaving = False, []
        if self._retracted:
            ready = [request for request in self._retracted if not request.inflight_steps]
            self._retracted = [request for request in self._retracted if request.inflight_steps]
            for request in ready:
                self._scheduler._add_request_to_queue(request, is_retracted=True)

    def _retract(self, request: Any) -> None:
        if self.is_held(request):
            kept = max(len(request.output_ids) - self.held.pop(request.rid).tokens, 0)
            del request.output_ids[kept:]
            for values in filter(None, (getattr(request.logprob, name) for name in _OUTPUT_LOGPROBS)):
                del values[kept:]
            request.finished_reason = request.finished_len = None
            if (request.ignored_stop_token_len or 0) > kept:
                request.ignored_stop_token_len = None
        self._retirer.retract(request, evict_for_req_count=0, offload_kv=False)
        self._retirer.settle_output(request)
        self._leaving.append(request)
