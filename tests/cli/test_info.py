import json
import subprocess
import sys
from importlib.metadata import version

import torch
from typer.testing import CliRunner

from kvcanary.cli import app


def test_info_shows_the_build_and_the_devices():
    facts = json.loads(CliRunner().invoke(app, ["info", "--json"]).stdout)
    assert facts["version"] == version("kvcanary")
    assert bool(facts["cuda"]) == bool(facts["architectures"])
    assert len(facts["gpus"]) == torch.cuda.device_count()
    assert bool(facts["gpus"]) != bool(facts["no_gpu_because"])
    assert "insufficient" not in (facts["no_gpu_because"] or "")
    table = CliRunner().invoke(app, ["info"]).stdout
    assert all(word in table for word in [facts["version"], facts["cpu"]["isa"], *facts["architectures"]])


def test_importing_the_package_needs_only_torch():
    code = "import sys, torch; known = set(sys.modules); import kvcanary; print(*set(sys.modules) - known)"
    loaded = {
        name.split(".")[0]
        for name in subprocess.check_output([sys.executable, "-c", code], text=True).split()
    }
    assert loaded - set(sys.stdlib_module_names) == {"kvcanary"}
