"""Fuzzes `restore_pages` with atheris (see ci/fuzz): an export is taken, or refused with nothing changed."""

import hashlib
import sys

import atheris
import torch

import kvcanary
from kvcanary.guard._export import ExportFormat

for reader in (ExportFormat.unpack, ExportFormat._open, ExportFormat._validate, kvcanary.Guard.restore_pages):
    atheris.instrument_func(reader)

GUARDS = [
    kvcanary.Guard(
        {"k": torch.zeros(4, 2, 2, 4)}, reserved_pages=[0], on_violation=lambda violation: None, heads=heads
    )
    for heads in (None, {"k": [2, 3]})
]


def restore(data):
    for guard in GUARDS:
        restore_to(guard, data)


def restore_to(guard, data):
    genuine = guard.export_pages([1, 2], 3).numpy().tobytes()
    # Random bytes never pass a checksum, so most inputs are laid over a genuine export and signed again.
    if data and data[0] % 4:
        body = bytes(
            a ^ b
            for a, b in zip(genuine[:-16], bytes(data[0] // 4) + data[1:] + bytes(len(genuine)), strict=False)
        )
        data = body + hashlib.sha256(body).digest()[:16]
    before = guard.export_pages(range(4))
    try:
        guard.restore_pages([1, 2], torch.tensor(list(data), dtype=torch.uint8))
    except ValueError:
        assert torch.equal(guard.export_pages(range(4)), before)
    guard.audit(kvcanary.Batch(block_table=torch.tensor([[1, 2]]), prefix_lens=torch.tensor([4])))
    assert all(2 <= violation.slot < 6 for violation in guard.drain())


atheris.Setup(sys.argv, restore)
atheris.Fuzz()
