"""From hidden states and an LM head to what a server returns."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from kvcanary._arguments import expect_integer, expect_number, expect_shape, expect_tensor
from kvcanary.logits._head import Head, HeadLike
from kvcanary.logits._logprobs import Logprobs, Scorer, scored_rows
from kvcanary.logits._modes import Decode, FullLogits, ItemScoring, Mode, Selection, select
from kvcanary.logits._ops import softcap
from kvcanary.logits._parallel import Shards

# 512 MiB in fp32: enough rows of the largest vocabularies to keep the head's product compute-bound.
_CHUNK_LOGITS = 2**27
_DECODE = Decode()


@dataclass(frozen=True, eq=False)
class LogitsOutput:
    """What was not asked for is None. Logits are fp32 [rows, vocab_size]."""

    next_token_logits: Tensor | None
    full_logits: Tensor | None
    logprobs: list[Logprobs | None] | None
    hidden_states: Tensor | None
    mm_input_embeds: Tensor | None = None


class LogitsProcessor(nn.Module):
    """Logits are `softcap(scale * (head(hidden_states) + bias))`, cropped to `vocab_size`.

    A `cap` that is None or not positive is off. With `group`, each rank's head holds its share of the
    vocabulary. The ranks then pass the same hidden states, or with `data_parallel` each its own. With
    `skip_all_gather` they exchange nothing, and each returns the logits of its own head's columns.
    """

    def __init__(
        self,
        vocab_size: int,
        *,
        scale: float | None = None,
        cap: float | None = None,
        fp32_product: bool = False,
        chunk_rows: int | None = None,
        group: "torch.distributed.ProcessGroup | None" = None,
        data_parallel: bool = False,
        bf16_product: bool = False,
        skip_all_gather: bool = False,
    ) -> None:
        super().__init__()
        expect_integer(vocab_size, "vocab_size", 1)
        if chunk_rows is not None:
            expect_integer(chunk_rows, "chunk_rows", 1)
        if cap is not None:
            expect_number(cap, "cap")
        if data_parallel and group is None:
            raise ValueError("group: expected a process group, since data_parallel is set, got None")
        if fp32_product and bf16_product:
            raise ValueError("bf16_product: expected False, since fp32_product is set, got True")
        self.vocab_size = int(vocab_size)
        self.scale = scale
        self.cap = None if cap is not None and cap <= 0 else cap
        self.fp32_product = fp32_product
        self.bf16_product = bf16_product
        self.chunk_rows = int(chunk_rows or max(_CHUNK_LOGITS // vocab_size, 1))
        self._shards = None if group is None or skip_all_gather else Shards(group)
        self._skip_all_gather = skip_all_gather
        self._data_parallel = data_parallel
        # The kernel refuses a bad cap or scale now, rather than at the first request.
        softcap(torch.empty(0, dtype=torch.float32, device="cpu"), self.cap, scale=scale)

    @torch.no_grad()
    def forward(
        self,
        hidden_states: Tensor,
        head: HeadLike,
        mode: Mode = _DECODE,
        *,
        bias: Tensor | None = None,
        out: Tensor | None = None,
        capture: Literal["none", "last", "all"] = "none",
        aux_hidden_states: Sequence[Tensor] | None = None,
        pre_norm_states: Tensor | None = None,
        mm_input_embeds: Tensor | None = None,
    ) -> LogitsOutput:
        """`hidden_states` is [tokens, hidden], and `head` a weight [vocab, hidden] or a function of rows.

        The logits go to the first rows of `out`, if given. `capture` returns the rows of `pre_norm_states`,
        or else of the joined `aux_hidden_states`, or else of `hidden_states`. `mm_input_embeds` is only
        handed on, for a draft model.
        """
        expect_shape(hidden_states, "hidden_states", "tokens", "hidden")
        if mm_input_embeds is not None:
            expect_tensor(mm_input_embeds, "mm_input_embeds")
        forced = torch.float32 if self.fp32_product else torch.bfloat16 if self.bf16_product else None
        project = Head(head, bias, hidden_states.shape[1], forced)
        selection = select(mode, hidden_states, self.vocab_size)
        captured = _captured(capture, selection, hidden_states, aux_hidden_states, pre_norm_states)
        predicting = hidden_states[:0] if isinstance(mode, ItemScoring) else selection.last(hidden_states)
        scorers = [scorer for scorer in selection.scorers or () if scorer and scorer.remaining]

        predicted, scored = [predicting.shape[0]], [sum(scorer.remaining for scorer in scorers)]
        if self._skip_all_gather and not isinstance(mode, ItemScoring):
            logits = self._own_columns(project, predicting, out)
        else:
            logits = _room(out, predicting, self.vocab_size)
            if self._shards and self._data_parallel:
                predicted, scored = self._shards.exchange(predicted + scored, hidden_states.device)
            for chunk, row_counts in self._chunks(predicted):
                self._fill(logits[chunk], self._blocks(project, predicting[chunk], row_counts))
        if max(scored):
            self._score(scorers, project, hidden_states, scored)

        return LogitsOutput(
            next_token_logits=None if isinstance(mode, (FullLogits, ItemScoring)) else logits,
            full_logits=logits if isinstance(mode, FullLogits) else None,
            logprobs=None
            if selection.scorers is None
            else [s.result() if s else None for s in selection.scorers],
            hidden_states=captured,
            mm_input_embeds=mm_input_embeds,
        )

    def _fill(self, logits: Tensor, blocks: list[Tensor]) -> None:
        _join(blocks, logits, self.cap, self.scale)

    def _own_columns(self, head: Head, rows: Tensor, out: Tensor | None) -> Tensor:
        """Logits as wide as the head, up to vocab_size. Only a call shows how wide a callable head is."""
        first = head(rows[: self.chunk_rows])
        logits = _room(out, rows, min(first.shape[1], self.vocab_size))
        self._fill(logits[: self.chunk_rows], [first[None]])
        for chunk, _ in self._chunks([rows.shape[0]])[1:]:
            self._fill(logits[chunk], [head(rows[chunk])[None]])
        return logits

    def _chunks(self, totals: list[int]) -> list[tuple[slice, list[int]]]:
        """Each chunk's rows and every rank's share of it. A rank that has run out still serves the others."""
        step = self.chunk_rows
        return [
            (slice(first, first + step), [min(max(total - first, 0), step) for total in totals])
            for first in (i * step for i in range((max(totals) + step - 1) // step))
        ]

    def _blocks(self, head: Head, rows: Tensor, row_counts: list[int]) -> list[Tensor]:
        """The head's product, as blocks [shards, len(rows), width] that cover the vocabulary in order."""
        if self._shards:
            return self._shards.project(head, rows, row_counts if self._data_parallel else None)
        return [head(rows)[None]]

    def _product(self, head: Head, rows: Tensor, row_counts: list[int]) -> Tensor:
        """[len(rows), vocab_size] in the head's dtype. Only shards are copied."""
        blocks = self._blocks(head, rows, row_counts)
        if blocks[0].shape[2] >= self.vocab_size:
            return blocks[0][0, :, : self.vocab_size]
        return _join(blocks, blocks[0].new_empty((len(rows), self.vocab_size)))

    def _score(self, scorers: list[Scorer], head: Head, hidden_states: Tensor, totals: list[int]) -> None:
        rows = scored_rows(scorers, hidden_states.device)
        waiting = deque(scorers)
        for chunk, row_counts in self._chunks(totals):
            product = self._product(head, hidden_states[rows[chunk]], row_counts)
            while len(product):
                count = waiting[0].remaining
                waiting[0].take(product[:count], self.scale, self.cap)
                product = product[count:]
                if not waiting[0].remaining:
                    waiting.popleft()
            del product  # even an empty view would keep this chunk's memory beside the next one's


def _room(out: Tensor | None, rows: Tensor, columns: int) -> Tensor:
    count = rows.shape[0]
    if out is None:
        return rows.new_empty((count, columns), dtype=torch.float32)
    expect_shape(out, "out", "rows", columns)
    if out.dtype != torch.float32:
        raise TypeError(f"out: expected dtype float32, got {out.dtype}")
    if out.shape[0] < count:
        raise ValueError(f"out: expected at least {count} rows, got {out.shape[0]}")
    return out[:count]


def _join(blocks: list[Tensor], out: Tensor, cap: float | None = None, scale: float | None = None) -> Tensor:
    """Fill `out` with the blocks' first columns, scaled and capped."""
    first, columns = 0, out.shape[1]
    for block in blocks:
        width = min(block.shape[0] * block.shape[2], columns - first)
        softcap(block, cap, out=out[:, first : first + width], scale=scale, vocab_size=width)
        first += width
    if first < columns:
        raise ValueError(f"head: expected at least vocab_size = {columns} columns in all, got {first}")
    return out


def _captured(
    capture: str, selection: Selection, final: Tensor, aux: Sequence[Tensor] | None, pre_norm: Tensor | None
) -> Tensor | None:
    if capture == "none":
        return None
    if capture not in ("last", "all"):
        raise ValueError(f"capture: expected 'none', 'last' or 'all', got {capture!r}")
    if pre_norm is not None:
        name, layers = "pre_norm_states", [pre_norm]
    elif aux is not None and len(aux):
        name, layers = "aux_hidden_states", list(aux)
    else:
        name, layers = "hidden_states", [final]
    for layer in layers:
        expect_shape(layer, name, final.shape[0], "hidden")
    if capture == "last":
        layers = [selection.last(layer) for layer in layers]
    return layers[0] if len(layers) == 1 else torch.cat(layers, dim=1)
