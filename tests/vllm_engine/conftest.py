"""Tests against a real vLLM, on its GPU if there is one. ci/engines installs a CPU build and switches them on."""

import os
import signal

import pytest
import torch

if os.environ.get("KVCANARY_VLLM_TESTS") == "1":
    from vllm_engine.environment import ENVIRONMENT

    os.environ.update(ENVIRONMENT)
    torch.cpu._is_amx_tile_supported = bool  # with AMX, vLLM packs keys in a layout that kvcanary refuses
    signal.signal(signal.SIGTERM, signal.default_int_handler)
else:
    collect_ignore_glob = ["*"]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    from tiny_models import Models

    return Models(tmp_path_factory.mktemp("models"))
