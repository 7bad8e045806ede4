"""The test of ci/test-install. It runs only when named."""

import sys
from pathlib import Path

import kvcanary
from vllm_engine.test_server import ask, ask_after_damage, vllm_serve


def test_the_installed_package_heals():
    assert Path(kvcanary.__file__).resolve().is_relative_to(Path(sys.prefix).resolve())
    with vllm_serve(KVCANARY="heal") as server:
        right = ask(server, stream=False)
        assert "Biscuit" in right
        assert "healing request" not in server.log()
        assert ask_after_damage(server, stream=False) == right
        assert server.log().count("healing request") == 1
