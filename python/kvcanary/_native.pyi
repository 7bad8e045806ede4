from collections.abc import Callable, Sequence

from torch import Tensor, device

def version() -> str: ...
def cuda_version() -> str: ...
def cuda_architectures() -> str: ...
def cpu_isa() -> str: ...
def check_gpu(ordinal: int, /) -> None: ...

MARKS_PER_ROW: int
MARKS: tuple[int, int, int]

def add_head_digests(sources: dict[str, Tensor], shard: int, slots: Tensor, out: Tensor, /) -> None: ...
def mark_logits(logits: Tensor, marks: Tensor, /) -> bool: ...
def softcap_(x: Tensor, cap: float, /) -> None: ...
def softcap(
    x: Tensor, out: Tensor, cap: float | None, scale: float | None, vocab_size: int | None, /
) -> None: ...
def token_logprobs(
    logits: Tensor,
    targets: Tensor,
    out: Tensor,
    scratch: Tensor,
    cap: float | None,
    temperature: float | None,
    row_temperatures: Tensor | None,
    /,
) -> None: ...
def token_logprobs_scratch_bytes(rows: int, columns: int, /) -> int: ...
def token_scores(
    logits: Tensor,
    targets: Tensor,
    out: Tensor,
    top: Tensor,
    top_ids: Tensor,
    ranks: Tensor,
    entropy: Tensor,
    scratch: Tensor,
    top_k: int,
    cap: float | None,
    temperature: float | None,
    row_temperatures: Tensor | None,
    keep_top_k: int | None,
    row_keep_top_k: Tensor | None,
    top_p: float | None,
    row_top_p: Tensor | None,
    min_p: float | None,
    row_min_p: Tensor | None,
    /,
) -> None: ...
def token_scores_scratch_bytes(rows: int, columns: int, /) -> int: ...

RECORD_BYTES: int
VIOLATION_FIELDS: int
HASH_NONE: int
HASH_PARTIAL: int
HASH_ALL: int
FAIL_REASONS: dict[str, int]

def canary_verify(
    context: object, plan: object, check_tokens: bool, scrub_visits: Tensor | None, scrub_period: int, /
) -> None: ...
def canary_write(
    context: object,
    plan: object,
    input_ids: Tensor,
    positions: Tensor,
    out_cache_loc: Tensor,
    assert_inputs: bool,
    expected_tokens: Tensor | None,
    expected_positions: Tensor | None,
    window_map: Tensor | None,
    /,
) -> None: ...
def canary_plan(
    verify_plan: object,
    write_plan: object,
    req_pool_indices: Tensor,
    prefix_lens: Tensor,
    extend_seq_lens: Tensor,
    req_to_token: Tensor,
    window: int,
    window_map: Tensor | None,
    verify_capacity: int,
    token_table: Tensor | None,
    token_table_lens: Tensor | None,
    token_offset: int,
    /,
) -> None: ...
def canary_scatter_tokens(flat_in: Tensor, offsets: Tensor, rows: Tensor, pool_out: Tensor, /) -> None: ...
def canary_expand_tree(
    values: list[object],
    parents: Tensor,
    hidden: bytes,
    make_plain: Callable[[int], Tensor | int],
    like: Tensor,
    upload: Callable[[bytearray], Tensor],
    /,
) -> Tensor: ...
def first_repeat(objects: list[object], /) -> int: ...
def canary_map_slots(slots: Tensor, window_map: Tensor, /) -> None: ...

_Entry = tuple[int, int | None, int, int, list[int], int, int, int, int, int, int]

ROW_HEAD_WORDS: int
REASONS: dict[str, int]

class Step:
    def verify_states(
        self, guards: tuple[StateGuard, ...], accesses: tuple[object, ...], lengths: Tensor, /
    ) -> None: ...
    def record_states(self, guards: tuple[StateGuard, ...], accesses: tuple[object, ...], /) -> None: ...
    def byte_dates(self) -> list[tuple[int, int]]: ...
    def is_ok(self) -> bool: ...
    def end(self, forward_ran: bool, /) -> None: ...
    def done(self) -> None: ...
    def verdict(self) -> tuple[int, bool, list[tuple[int, int, int]], list[int]]: ...

class Guard:
    nbytes: int
    def __init__(
        self,
        sources: dict[str, Tensor],
        reserved_pages: Sequence[int],
        scrub_period: int,
        window: int,
        ring_size: int,
        log_capacity: int,
        check_padding: bool,
        check_stale_bytes: bool,
        allocate: Callable[[device, int, int], tuple[Tensor, Tensor]],
        /,
    ) -> None: ...
    def verify(self, batch: object, /) -> None: ...
    def record(self, batch: object, /) -> None: ...
    def audit(self, batch: object, /) -> None: ...
    def begin(self, batch: object, audit: Tensor | None, /) -> Step: ...
    def count_requests(self, batch: object, /) -> int: ...
    def affected(self, batch: object, slots: Tensor, positions: Tensor, first_step: int, /) -> Step: ...
    def sweep(self, plan: object, /) -> None: ...
    def audit_pages(self, pages: Tensor, count: int, part_full: bool, /) -> None: ...
    def compare_pages(
        self, pages: Tensor, count: int, first_source: int, num_sources: int, out: Tensor, /
    ) -> None: ...
    def free_pages(self, pages: Tensor, count: int, /) -> None: ...
    def gather(self, indices: Tensor, are_pages: bool, same_guard: bool, rows: Tensor, /) -> None: ...
    def scatter(self, indices: Tensor, are_pages: bool, same_guard: bool, rows: Tensor, /) -> None: ...
    def take(self, inbox: list[_Entry], /) -> None: ...
    def publish_stats(self) -> None: ...
    def progress(self) -> tuple[int, int, int, int, int]: ...
    def stats(self) -> dict[str, int]: ...

def addresses(tensors: list[Tensor], /) -> bytes: ...
def tensor_digests(tensors: dict[str, Tensor], out: Tensor, /) -> None: ...

class Seal:
    def __init__(
        self,
        tensors: dict[str, Tensor],
        scrub_period: int,
        allocate: Callable[[device, int, int], tuple[Tensor, Tensor]],
        /,
    ) -> None: ...
    def nbytes(self) -> int: ...
    def check(self) -> None: ...
    def audit(self) -> None: ...
    def update(self, first: int, count: int, /) -> None: ...
    def move(self, tensors: dict[str, Tensor], /) -> None: ...
    def take(self, inbox: list[_Entry], /) -> None: ...
    def stats(self) -> tuple[int, ...]: ...

class StateGuard:
    def __init__(
        self,
        sources: dict[str, Tensor],
        reserved_slots: Sequence[int],
        scrub_period: int,
        allocate: Callable[[device, int, int], tuple[Tensor, Tensor]],
        /,
    ) -> None: ...
    def nbytes(self) -> int: ...
    def verify(self, batch: object, reads: Tensor, make_result: Callable[[int], Tensor], /) -> Tensor: ...
    def record(self, batch: object, writes: Tensor, /) -> None: ...
    def checkpoint(self, slots: Tensor, /) -> None: ...
    def audit_slots(self, slots: Tensor, /) -> None: ...
    def free_slots(self, slots: Tensor, /) -> None: ...
    def copy_slots(self, source: Tensor, target: Tensor, /) -> None: ...
    def take(self, inbox: list[_Entry], /) -> None: ...
    def stats(self) -> tuple[int, ...]: ...

PLAN_ROW_BYTES: int
PLAN_NEGATIVE_LENGTH: int
PLAN_EXTEND_PAST_SEQ: int
PLAN_LENGTH_PAST_32_BITS: int
PLAN_OVER_CAPACITY: int
PLAN_BAD_INDEX: int

def plan_prefill(
    extend_lens: Tensor,
    seq_lens: Tensor,
    compress_plan: Tensor,
    write_plan: Tensor,
    compress_ratio: int,
    overlap: bool,
    pad: bool,
    status: Tensor | None,
    keep_last: int,
    /,
) -> tuple[int, int]: ...
def plan_ring_prefill(
    extend_lens: Tensor,
    compress_plan: Tensor,
    write_plan: Tensor,
    pad: bool,
    seq_lens: Tensor,
    rid: Tensor,
    req_to_token: Tensor,
    full_to_state: Tensor,
    compress_ratio: int,
    swa_page_size: int,
    ring_size: int,
    use_req_ring: bool,
    status: Tensor | None,
    /,
) -> tuple[int, int]: ...
def plan_ring_decode(
    decode_plan: Tensor,
    seq_lens: Tensor,
    rid: Tensor,
    req_to_token: Tensor,
    full_to_state: Tensor,
    compress_ratio: int,
    swa_page_size: int,
    ring_size: int,
    use_req_ring: bool,
    status: Tensor | None,
    /,
) -> None: ...
