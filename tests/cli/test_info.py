import json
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
