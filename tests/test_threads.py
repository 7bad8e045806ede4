"""The CPU back end beside torch's own threads."""

import subprocess
import sys

import pytest
import torch

SCRIPT = """
import os, signal, torch
from kvcanary.logits import softcap_

def threads():
    return len(os.listdir("/proc/self/task"))

torch.set_num_threads(3)
x = torch.full((4, 2**18), 1000.0).sqrt_().square_()
before = threads()
softcap_(x, 8.0)
print(threads() - before, x.min().item(), x.max().item(), flush=True)
if os.fork() == 0:
    signal.alarm(30)
    softcap_(x, 0.5)
    print(threads(), x.numpy().min(), x.numpy().max(), flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="this torch has no OpenMP")
def test_it_borrows_torchs_threads_and_starts_its_own_after_a_fork():
    lines = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True, timeout=120).splitlines()
    assert lines == ["0 8.0 8.0", "3 0.5 0.5"]
