"""The runbook's rehearsal, as it is written."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_engine.test_server import vllm_serve

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif("KVCANARY_ENGINES_DIR" not in os.environ, reason="needs the model of ci/engines")
def test_the_rehearsal_ends_in_a_healed_request_its_metric_and_its_report(tmp_path):
    start, steps = re.findall(
        r"^```sh\n(.*?)^```", (ROOT / "docs/runbook.md").read_text(), re.DOTALL | re.MULTILINE
    )
    variables = dict(re.findall(r"(\w+)=(\S+)", start))
    variables["PYTHONPATH"] = f"{ROOT / variables['PYTHONPATH']}:{os.environ['PYTHONPATH']}"
    variables["KVCANARY_LOG"] = str(tmp_path / variables["KVCANARY_LOG"])
    with vllm_serve(*start.split()[-2:], **variables) as server:
        script = steps.replace("127.0.0.1:8000", server.url)
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment = os.environ | {"PATH": path, "no_proxy": "127.0.0.1"}
        done = subprocess.run(
            ["bash", "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
    print(done.stdout, done.stderr)
    before, after = (json.loads(line) for line in done.stdout.splitlines() if '"choices"' in line)
    assert before["choices"][0]["text"] == after["choices"][0]["text"]
    assert re.search(r"^kvcanary_requests_healed_total\{.*\} 1\.0$", done.stdout, re.MULTILINE)
    assert "Incident 1, write" in done.stdout
    assert after["id"] in done.stdout.partition("Incident 1")[2]
    assert done.returncode == 1
