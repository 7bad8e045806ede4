"""Tests of `KVCANARY=` in a real SGLang, on its GPU if there is one. ci/engines installs it and switches them on."""

import os
import signal

import pytest
import torch

if os.environ.get("KVCANARY_SGLANG_TESTS") == "1":
    from sglang_engine.environment import ENVIRONMENT

    os.environ.update(ENVIRONMENT)
    torch.set_num_threads(1)  # it has been imported, and has not seen OMP_NUM_THREADS
    signal.signal(signal.SIGTERM, signal.default_int_handler)
else:
    collect_ignore_glob = ["*"]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    from tiny_models import Models

    return Models(tmp_path_factory.mktemp("models"))
