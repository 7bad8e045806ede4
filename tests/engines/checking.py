"""Runs `kvcanary check` against a real server. KVCANARY_HEALTHY_RUNS repeats the healthy runs with new seeds."""

import json
import os
import subprocess
import sys

SEEDS = range(1, int(os.environ.get("KVCANARY_HEALTHY_RUNS", "1")) + 1)


def check(server, *arguments, key="", admin_key="", flush=True):
    command = [sys.executable, "-m", "kvcanary", "check", server.url, "--json", "--quick", "--timeout=600"]
    environment = {**os.environ, "KVCANARY_API_KEY": key, "KVCANARY_ADMIN_API_KEY": admin_key}
    return subprocess.run(
        [*command, *["--flush"] * flush, *arguments], capture_output=True, text=True, env=environment
    )


def assert_consistent(result, dialect):
    assert result.returncode == 0, result.stderr or json.loads(result.stdout)["findings"]
    report = json.loads(result.stdout)
    print({scenario["name"]: scenario["gaps"] for scenario in report["scenarios"]})
    assert report["settings"]["dialect"] == dialect
    assert not report["notes"], report["notes"]
    return report
