import argparse
import dataclasses
import importlib.util
import json
import platform
import sys
from pathlib import Path

import torch

import kvcanary
from benchmarks import report, timing

# Each suite is a module here whose `rows()` yields report.Row. The value says whether it needs a GPU.
SUITES: dict[str, bool] = {
    "canary": True,
    "startup": True,
    "step": True,
    "always_on": True,
    "serving": True,
    "vllm_serving": True,
    "vllm_logprobs": True,  # after vllm_serving, whose guard must be on when vLLM first loads its plugins
    "regions": True,
    "sglang_serving": True,
    "cpu_hashing": False,
    "plan": True,
    "sweep": False,
    "planner": True,
    "ring_planner": True,
    "logits": True,
    "logits_cpu": False,
    "scores": True,
    "scores_cpu": False,
}


def _cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())


def _machine() -> str:
    text = f"kvcanary {kvcanary.__version__}, torch {torch.__version__}, {_cpu_name()}"
    if torch.cuda.is_available():
        text += f", {torch.cuda.get_device_name()}, streaming {timing.streaming_bandwidth() / 1e12:.2f} TB/s"
    return text


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Exits 1 if a target is missed."
    )
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; default: all that can run here")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args()
    runnable = [name for name, needs_gpu in SUITES.items() if torch.cuda.is_available() or not needs_gpu]
    if not options.suites:
        absent = [engine for engine in ("vllm", "sglang") if not importlib.util.find_spec(engine)]
        runnable = [name for name in runnable if name.partition("_")[0] not in absent]
    for name in options.suites:
        if name not in runnable:
            parser.error(f"suite {name!r} needs a GPU" if name in SUITES else f"no suite is named {name!r}")

    machine = _machine()
    print(machine)
    results = {}
    for name in options.suites or runnable:
        results[name] = list(importlib.import_module(f"benchmarks.{name}").rows())
        print(f"\n{name}\n\n{report.table(results[name])}", flush=True)
        if options.json:
            document = {"format_version": 1, "machine": machine, "suites": results}
            options.json.write_text(json.dumps(document, indent=1, default=dataclasses.asdict) + "\n")
    return 0 if all(row.met for rows in results.values() for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
