"""The export formats, which docs/records.md specifies."""

import hashlib
import json
import math
import struct
from collections.abc import Iterable, Mapping, Sequence

import torch

from kvcanary._native import ROW_HEAD_WORDS
from kvcanary.guard._heads import MOST_COLUMNS, WHOLE, Column, head_numbers

_MAGIC = b"KVCANARY"
_WHOLE_SOURCES, _BY_HEAD = 1, 2  # the versions
_HEADER = struct.Struct("<8sIIQ16s")  # magic, version, columns, tokens, fingerprint
_COLUMN = struct.Struct("<Ii")
_CHECKSUM_BYTES = 16
_POSITION_WORD, _KV_WORD = 1, 3
_LOWEST_POSITION = -1  # of a slot that has a record


def _checksum(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).digest()[:_CHECKSUM_BYTES]


def _records(rows: torch.Tensor) -> torch.Tensor:
    """What all ranks' exports of the same slots must agree on. A slot with no record keeps words of an old one."""
    return rows[:, :ROW_HEAD_WORDS].where(
        rows[:, _POSITION_WORD, None] >= _LOWEST_POSITION, _LOWEST_POSITION - 1
    )


class ExportFormat:
    """Packs and unpacks the rows of one Guard. Strides, page size and device are no part of its fingerprint."""

    def __init__(
        self, sources: Mapping[str, torch.Tensor], columns: list[Column], names: Sequence[str]
    ) -> None:
        split = {column.source for column in columns if column.head != WHOLE}
        self._version = _BY_HEAD if split else _WHOLE_SOURCES
        described = [
            [name, str(view.dtype).removeprefix("torch."), math.prod(view.shape[2 + (index in split) :])]
            + ([index in split] if split else [])
            for index, (name, view) in enumerate(sources.items())
        ]
        self._fingerprint = _checksum(json.dumps(described, separators=(",", ":")).encode())
        self._columns, self._names = columns, names
        self.row_words = ROW_HEAD_WORDS + len(columns)

    def choose(self, heads: Iterable[int] | None) -> list[int]:
        """The columns of these heads, and of the sources that have none."""
        if heads is None:
            return list(range(len(self._columns)))
        wanted = set(head_numbers(heads, "heads"))
        if missing := wanted - {column.head for column in self._columns}:
            raise ValueError(f"heads: expected those that this Guard was given, got {min(missing)}")
        return [index for index, (_, head) in enumerate(self._columns) if head == WHOLE or head in wanted]

    def pack(self, rows: torch.Tensor, chosen: list[int]) -> torch.Tensor:
        table = b""
        if self._version == _BY_HEAD:
            table = b"".join(_COLUMN.pack(*self._columns[index]) for index in chosen)
            rows = rows[:, [*range(ROW_HEAD_WORDS), *(ROW_HEAD_WORDS + index for index in chosen)]]
            rows[:, _KV_WORD] = 0  # it folds one rank's heads
        start = _HEADER.pack(_MAGIC, self._version, len(chosen), len(rows), self._fingerprint) + table
        buffer = bytearray(len(start) + rows.nbytes + _CHECKSUM_BYTES)
        buffer[: len(start)] = start
        export = torch.frombuffer(buffer, dtype=torch.uint8)
        export[len(start) : -_CHECKSUM_BYTES].view(torch.int64).copy_(rows.flatten())
        buffer[-_CHECKSUM_BYTES:] = _checksum(memoryview(buffer)[:-_CHECKSUM_BYTES])
        return export

    def unpack(self, export: torch.Tensor | Sequence[torch.Tensor]) -> torch.Tensor:
        """This Guard's rows, on the CPU, from one export or from several of the same slots."""
        if self._version == _WHOLE_SOURCES and not isinstance(export, list | tuple):
            return self._open(export)[1]
        exports = export if isinstance(export, list | tuple) else [export]
        if not 0 < len(exports) <= MOST_COLUMNS:
            raise ValueError(f"export: expected 1 to {MOST_COLUMNS} exports, got {len(exports)}")
        opened = [self._open(each) for each in exports]
        first, digests = opened[0][1], dict[Column, torch.Tensor]()
        for columns, rows in reversed(opened):  # so the first to have a column wins
            if rows is not first and self._version == _WHOLE_SOURCES:
                raise ValueError(f"export: expected one, as this Guard has no `heads`, got {len(exports)}")
            if rows is not first and not torch.equal(_records(rows), _records(first)):
                raise ValueError("export: expected exports of the same tokens, got some whose records differ")
            digests.update(zip(columns, rows[:, ROW_HEAD_WORDS:, None].unbind(1), strict=True))
        for column, name in zip(self._columns, self._names, strict=True):
            if column not in digests:
                held = sorted({head for _, head in digests} - {WHOLE})
                raise ValueError(
                    f"export: from another rank. It lacks {name!r}, and has the heads {held[:64]}"
                )
        return torch.cat([first[:, :ROW_HEAD_WORDS], *(digests[column] for column in self._columns)], 1)

    def _open(self, export: object) -> tuple[list[Column], torch.Tensor]:
        if not isinstance(export, torch.Tensor) or export.dtype != torch.uint8:
            got = export.dtype if isinstance(export, torch.Tensor) else type(export).__name__
            raise TypeError(f"export: expected a uint8 tensor from export_pages, got {got}")
        if export.ndim != 1:
            raise ValueError(f"export: expected one axis, got shape {list(export.shape)}")
        if len(export) < _HEADER.size + _CHECKSUM_BYTES:
            raise ValueError(f"export: truncated, {len(export)} bytes do not hold a header")
        buffer = bytearray(len(export))
        copy = torch.frombuffer(buffer, dtype=torch.uint8).copy_(export)
        start = self._validate(buffer)
        columns = self._columns
        if self._version == _BY_HEAD:
            columns = [Column(*pair) for pair in _COLUMN.iter_unpack(buffer[_HEADER.size : start])]
        return columns, copy[start:-_CHECKSUM_BYTES].view(torch.int64).view(-1, ROW_HEAD_WORDS + len(columns))

    def _validate(self, buffer: bytearray) -> int:
        """Returns where its rows start."""
        magic, version, count, num_tokens, fingerprint = _HEADER.unpack_from(buffer)
        if magic != _MAGIC:
            raise ValueError("export: not a kvcanary export, or damaged at its start")
        if version not in (_WHOLE_SOURCES, _BY_HEAD):
            raise ValueError(f"export: format version {version}, and this release reads 1 and 2")
        start = _HEADER.size + (count * _COLUMN.size if version == _BY_HEAD else 0)
        size = start + num_tokens * (ROW_HEAD_WORDS + count) * 8 + _CHECKSUM_BYTES
        if len(buffer) != size:
            state = "truncated" if len(buffer) < size else "damaged"
            raise ValueError(f"export: {state}, its header says {size} bytes and it has {len(buffer)}")
        if _checksum(memoryview(buffer)[:-_CHECKSUM_BYTES]) != buffer[-_CHECKSUM_BYTES:]:
            raise ValueError("export: damaged, its checksum does not match")
        if version != self._version:
            raise ValueError(
                f"export: from another kind of cache. It has format version {version}: "
                "give `heads` to both Guards, or to neither"
            )
        counts_fit = 0 < count <= MOST_COLUMNS if version == _BY_HEAD else count == len(self._columns)
        if not counts_fit or fingerprint != self._fingerprint:
            raise ValueError(
                f"export: from another kind of cache. Its {count} sources and this Guard's "
                f"{len(self._columns)} differ in names, order, dtypes or elements per slot"
            )
        return int(start)
