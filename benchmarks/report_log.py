"""What `kvcanary report` costs on a long log: python -m benchmarks.report_log [--lines N] [CASE ...]"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

_START = 1_800_000_000
_SERVER = {"run": "5f3a9c1e", "host": "node7", "engine": "vLLM", "engine_version": "0.35.0"}
_ABOUT = {"model": "meta-llama/Llama-3.1-8B-Instruct", "mode": "heal"}


def _line(event: str, time: float, request: int, **fields: object) -> dict[str, object]:
    head = {"format_version": 2, "time": _START + time, "event": event}
    return head | _SERVER | _ABOUT | {"request_id": f"cmpl-{request:016x}-0"} | fields


def _damage(time: float, request: int, number: int, content: str | None) -> dict[str, object]:
    page, rank = number % 40_000, number % 8
    return _line(
        "damage",
        time,
        request,
        rank=rank,
        step=number // 256 + 1,
        position=16 * (number % 64),
        page=page,
        slots=list(range(16 * page, 16 * page + 16)),
        reasons=["bytes"],
        layers=[30, 31],
        sources=[f"model.layers.{layer}.self_attn.attn.{half}" for layer in (30, 31) for half in "kv"],
        last_good_step=number // 256,
        gpu=f"GPU-{rank:08x}-1c2d-4e5f-8a9b-0c1d2e3f4a5b",
        group_layers=32,
        origin="offloaded",
        content=content,
    )


def _flood(number: int) -> dict[str, object]:
    """A broken offload tier on 8 ranks. Each request has 63 findings, and is healed."""
    if number % 64 == 63:
        return _line("healed", number / 997, number // 64, position=0, last_good_step=number // 256)
    return _damage(number / 997, number // 64, number, "other" if number % 256 < 32 else None)


CASES = {
    "flood": _flood,
    "incidents": lambda number: _damage(number * 700.0, number, number, None),
}


def _costs(log: Path) -> Iterator[str]:
    for options in ([], ["--json"]):
        command = [sys.executable, "-m", "kvcanary", "report", log, *options]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if os.waitstatus_to_exitcode(status) not in (0, 1):
            raise SystemExit("the report has failed")
        seconds = usage.ru_utime + usage.ru_stime
        yield f"{'JSON' if options else 'text'} {seconds:.1f} CPU-s, {usage.ru_maxrss / 2**20:.2f} GiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--lines", type=int, default=10**6)
    arguments = parser.parse_args()
    for case in arguments.cases:
        with tempfile.TemporaryDirectory() as folder:
            with (log := Path(folder, "log.jsonl")).open("w") as file:
                file.writelines(json.dumps(CASES[case](number)) + "\n" for number in range(arguments.lines))
            print(f"{case}, {log.stat().st_size / 1e6:.0f} MB: {'; '.join(_costs(log))}", flush=True)


if __name__ == "__main__":
    main()
