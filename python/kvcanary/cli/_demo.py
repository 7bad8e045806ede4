"""`kvcanary demo`. It imports transformers only when it runs."""

import contextlib
import importlib
import json
import logging
import os
import sys
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, NoReturn

import torch
import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from kvcanary._text import printable
from kvcanary.cli._devices import best_device
from kvcanary.guard._alerts import logger

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _give_up(message: str) -> NoReturn:
    print(f"kvcanary demo: {printable(' '.join(message.split()))}", file=sys.stderr)
    raise typer.Exit(2)


def _import_transformers() -> Any:
    try:
        importlib.import_module("psutil")
        transformers = importlib.import_module("transformers")
    except ImportError as error:
        _give_up(
            f"{error}. The demo needs kvcanary's `transformers` extra: pip install '.[transformers]' in its checkout"
        )
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    return transformers


@contextlib.contextmanager
def _quiet_on_one_thread() -> Iterator[None]:
    """OpenMP's threads spin as they wait for each other, which on busy cores slows a small model a hundredfold.

    Its wait policy is fixed as torch loads, so the demo uses one thread unless the user has chosen.
    """
    threads, level = torch.get_num_threads(), logger.level
    if not {"OMP_NUM_THREADS", "OMP_WAIT_POLICY"} & os.environ.keys():
        torch.set_num_threads(1)
    logger.setLevel(logging.CRITICAL)  # the report says what was found
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        logger.setLevel(level)


def _run(model: str, version: str) -> dict[str, Any]:
    from kvcanary.cli import _demo_faults, _demo_models, _demo_report
    from kvcanary.integrations.transformers._layout import find_layout

    try:
        find_layout()
    except RuntimeError as error:
        _give_up(str(error))
    device, console = best_device(), Console(stderr=True)
    columns = (TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=(3 + len(_demo_faults.FAULTS)) * (_demo_faults.NEW_TOKENS + 2))

        def begin(stage: str) -> None:
            progress.update(task, description=stage)
            if not console.is_terminal:
                print(f"{stage}...", file=sys.stderr)

        begin("Loading the model")
        try:
            subject = _demo_models.load(model, device)
        except Exception as error:  # the hub, the file system and the model's own code each have theirs
            _give_up(f"cannot load --model {model!r} (`--model tiny` needs no download): {error}")
        advance, faults = partial(progress.advance, task), []
        try:
            begin("Clean run")
            clean = _demo_faults.serve(subject, None, advance)
            begin("Damaged, without kvcanary")
            damaged = _demo_faults.serve(subject, _demo_faults.overwrite_page, advance, "off")
            begin("Damaged and healed")
            healed = _demo_faults.serve(subject, _demo_faults.overwrite_page, advance, "heal")
            healing = _demo_report.healing_entry(subject, clean, damaged, healed)
            for name, fault in _demo_faults.FAULTS.items():
                begin(f"Fault: {name}")
                faults.append(
                    _demo_report.fault_entry(name, _demo_faults.serve(subject, fault, advance), clean)
                )
        except (RuntimeError, ValueError) as error:
            _give_up(f"cannot serve --model {model!r} with continuous batching: {error}")
    entry = _demo_report.clean_entry(subject, clean)
    return {
        "format_version": 1,
        "model": model,
        "layers": subject.model.config.get_text_config().num_hidden_layers,
        "device": torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
        "transformers": version,
        "clean": entry,
        "faults": faults,
        "healing": healing,
        "problems": _demo_report.problems(
            entry, faults, healing, is_exact=subject.model.dtype == torch.float32
        ),
    }


def demo(
    model: Annotated[
        str,
        typer.Option(metavar="NAME_OR_PATH", help="A causal language model, or `tiny` for random weights."),
    ] = DEFAULT_MODEL,
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON.")] = False,
) -> None:
    """Answer one question three times: healthy, with a damaged KV cache, and damaged but healed.

    Then locate three smaller faults. Exits 1 on a false alarm, a miss or a failure to heal, and 2 if it cannot run.
    """
    with contextlib.redirect_stdout(sys.stderr), _quiet_on_one_thread():
        document = _run(model, _import_transformers().__version__)
    if as_json:
        print(json.dumps(document, indent=2))
    else:
        from kvcanary.cli._demo_report import show

        show(document, Console())
    raise typer.Exit(1 if document["problems"] else 0)
