"""The export format, which docs/records.md specifies."""

import hashlib
import json
import math
import struct
from collections.abc import Mapping

import torch

from kvcanary._native import ROW_HEAD_WORDS

_MAGIC = b"KVCANARY"
_VERSION = 1
_HEADER = struct.Struct("<8sIIQ16s")  # magic, version, sources, tokens, fingerprint
_CHECKSUM_BYTES = 16


def _checksum(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).digest()[:_CHECKSUM_BYTES]


class ExportFormat:
    """Packs and unpacks the rows of one Guard. Strides, page size and device are no part of its fingerprint."""

    def __init__(self, sources: Mapping[str, torch.Tensor]) -> None:
        described = [
            [name, str(view.dtype).removeprefix("torch."), math.prod(view.shape[2:])]
            for name, view in sources.items()
        ]
        self._fingerprint = _checksum(json.dumps(described, separators=(",", ":")).encode())
        self._num_sources = len(sources)
        self.row_words = ROW_HEAD_WORDS + len(sources)

    def pack(self, rows: torch.Tensor) -> torch.Tensor:
        buffer = bytearray(_HEADER.size + rows.nbytes + _CHECKSUM_BYTES)
        _HEADER.pack_into(buffer, 0, _MAGIC, _VERSION, self._num_sources, len(rows), self._fingerprint)
        export = torch.frombuffer(buffer, dtype=torch.uint8)
        export[_HEADER.size : -_CHECKSUM_BYTES].view(torch.int64).copy_(rows.flatten())
        buffer[-_CHECKSUM_BYTES:] = _checksum(memoryview(buffer)[:-_CHECKSUM_BYTES])
        return export

    def unpack(self, export: torch.Tensor) -> torch.Tensor:
        """The rows, on the CPU."""
        if not isinstance(export, torch.Tensor) or export.dtype != torch.uint8:
            got = export.dtype if isinstance(export, torch.Tensor) else type(export).__name__
            raise TypeError(f"export: expected a uint8 tensor from export_pages, got {got}")
        if export.ndim != 1:
            raise ValueError(f"export: expected one axis, got shape {list(export.shape)}")
        if len(export) < _HEADER.size + _CHECKSUM_BYTES:
            raise ValueError(f"export: truncated, {len(export)} bytes do not hold a header")
        buffer = bytearray(len(export))
        copy = torch.frombuffer(buffer, dtype=torch.uint8).copy_(export)
        self._validate(buffer)
        return copy[_HEADER.size : -_CHECKSUM_BYTES].view(torch.int64).view(-1, self.row_words)

    def _validate(self, buffer: bytearray) -> None:
        magic, version, num_sources, num_tokens, fingerprint = _HEADER.unpack_from(buffer)
        if magic != _MAGIC:
            raise ValueError("export: not a kvcanary export, or damaged at its start")
        if version != _VERSION:
            raise ValueError(f"export: format version {version}, and this release reads {_VERSION}")
        size = _HEADER.size + num_tokens * (ROW_HEAD_WORDS + num_sources) * 8 + _CHECKSUM_BYTES
        if len(buffer) != size:
            state = "truncated" if len(buffer) < size else "damaged"
            raise ValueError(f"export: {state}, its header says {size} bytes and it has {len(buffer)}")
        if _checksum(memoryview(buffer)[:-_CHECKSUM_BYTES]) != buffer[-_CHECKSUM_BYTES:]:
            raise ValueError("export: damaged, its checksum does not match")
        if (num_sources, fingerprint) != (self._num_sources, self._fingerprint):
            raise ValueError(
                f"export: from another kind of cache. Its {num_sources} sources and this Guard's "
                f"{self._num_sources} differ in names, order, dtypes or elements per slot"
            )
