"""`kvcanary drill`."""

import dataclasses
import json
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

from kvcanary._drill.faults import FAULTS
from kvcanary._drill.healthy import SCENARIOS
from kvcanary._drill.run import FaultResult, HealthyResult, run_fault, run_healthy
from kvcanary.cli._devices import best_device, gpu_problem


def _device(name: str | None) -> torch.device:
    if name is None:
        return best_device()
    gpus = {f"cuda:{ordinal}": ordinal for ordinal in range(torch.cuda.device_count())}
    gpus |= {"cuda": 0} if gpus else {}
    if name != "cpu" and name not in gpus:
        raise typer.BadParameter(f"expected one of {['cpu', *gpus]}, got {name!r}", param_hint="--device")
    if name in gpus and (problem := gpu_problem(gpus[name])):
        raise typer.BadParameter(problem, param_hint="--device")
    return torch.device(name)


def _verdict(good: bool, yes: str, no: str) -> Text:
    return Text(yes, style="green") if good else Text(no, style="bold red")


def _show(faults: list[FaultResult], healthy: list[HealthyResult], device: torch.device) -> None:
    console = Console()
    table = Table("#", "fault", "result", "steps", "reported as", box=None, pad_edge=False)
    for fault in faults:
        steps = f"{fault.steps or '-'} of {fault.promised_steps}"
        report = fault.report.partition(":")[0] if fault.caught else fault.report
        table.add_row(
            str(fault.number), fault.name, _verdict(fault.caught, "caught", "MISSED"), steps, Text(report)
        )
    console.print(table)
    table = Table("healthy traffic", "result", box=None, pad_edge=False)
    for scenario in healthy:
        table.add_row(scenario.name, _verdict(scenario.silent, "silent", f"FAILED: {scenario.report}"))
    console.print("", table, "", sep="")
    caught, silent = sum(fault.caught for fault in faults), sum(scenario.silent for scenario in healthy)
    summary = f"{caught} of {len(faults)} faults caught, {silent} of {len(healthy)} healthy scenarios silent"
    console.print(Text(f"On {device}: {summary}."))


def drill(
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:N. Default: the GPU if there is one.")
    ] = None,
    scrub_period: Annotated[int, typer.Option(min=1, max=4096, help="The Guard's scrub period.")] = 128,
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON.")] = False,
) -> None:
    """Inject every kind of fault into a small cache, and run healthy traffic. Exits 1 on a miss or a false alarm."""
    where = _device(device)
    progress = Console(stderr=True)
    numbers = track(
        sorted(FAULTS), "drilling", console=progress, transient=True, disable=not progress.is_terminal
    )
    faults = [run_fault(number, where, scrub_period) for number in numbers]
    healthy = [run_healthy(name, where, scrub_period) for name in SCENARIOS]
    if as_json:
        document = {
            "format_version": 1,
            "device": str(where),
            "scrub_period": scrub_period,
            "faults": faults,
            "healthy": healthy,
        }
        print(json.dumps(document, indent=2, default=dataclasses.asdict))
    else:
        _show(faults, healthy, where)
    if not all(fault.caught for fault in faults) or not all(scenario.silent for scenario in healthy):
        raise typer.Exit(1)
