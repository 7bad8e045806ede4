"""The demo's JSON document, and the same for a terminal."""

import dataclasses
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvcanary._text import printable
from kvcanary.cli._demo_faults import FAULT_STEP, OVERWRITTEN, VICTIM, VICTIM_INDEX, Outcome
from kvcanary.cli._demo_models import Subject
from kvcanary.guard._results import reason_names
from kvcanary.integrations.transformers import EngineViolation

Document = dict[str, Any]


def _violation(violation: EngineViolation) -> Document:
    fields = ("request_id", "position", "slot", "sources", "layers", "step")
    return {"reasons": reason_names(violation.reasons)} | {name: getattr(violation, name) for name in fields}


def clean_entry(subject: Subject, outcome: Outcome) -> Document:
    assert outcome.stats is not None
    return {
        "violations": len(outcome.violations),
        **dataclasses.asdict(outcome.stats),
        "false_alarms": [_violation(violation) for violation in outcome.violations],
        "outputs": [
            {"prompt": question, "text": subject.decode(tokens), "tokens": tokens}
            for question, tokens in zip(subject.questions, outcome.tokens, strict=True)
        ],
    }


def fault_entry(name: str, outcome: Outcome, clean: Outcome) -> Document:
    damage = outcome.damage
    if damage is None:
        raise RuntimeError(f"the engine ended before the {name} could be put in")
    found = next(filter(damage.is_located_by, outcome.violations), None)
    return {
        "name": name,
        "caught": found is not None,
        "injected": {
            "what": damage.what,
            "request_id": VICTIM,
            "position": damage.position,
            "slot": damage.slot,
            "sources": damage.sources,
            "step": FAULT_STEP,
        },
        "found": found and _violation(found),
        "violations": len(outcome.violations),
        "false_alarms": [_violation(v) for v in outcome.violations if v.step < FAULT_STEP],
        "tokens_changed": outcome.tokens != clean.tokens,
    }


def healing_entry(subject: Subject, clean: Outcome, damaged: Outcome, healed: Outcome) -> Document:
    assert healed.stats is not None
    runs = {"healthy": clean, "damaged": damaged, "healed": healed}
    # False alarms can end the run before the page is overwritten.
    found = next(filter(healed.damage.is_located_by, healed.violations), None) if healed.damage else None
    return {
        "prompt": subject.questions[VICTIM_INDEX],
        "what": OVERWRITTEN,
        **{
            name: {"text": subject.decode(run.tokens[VICTIM_INDEX]), "tokens": run.tokens[VICTIM_INDEX]}
            for name, run in runs.items()
        },
        "found": found and _violation(found),
        "requests_healed": healed.stats.requests_healed,
        "requests_failed": healed.stats.requests_failed,
        "tokens_changed": damaged.tokens != clean.tokens,
        "tokens_restored": healed.tokens == clean.tokens,
    }


def problems(clean: Document, faults: list[Document], healing: Document, *, is_exact: bool) -> list[str]:
    """`is_exact` is false in 16-bit floats, where a healthy recomputation may round to another token."""
    found = [f"missed the {fault['name']}" for fault in faults if not fault["caught"]]
    if healing["requests_failed"] or not healing["requests_healed"]:
        found.append("the overwritten page was not healed")
    elif is_exact and not healing["tokens_restored"]:
        found.append("the healed answer is not the healthy one")
    if alarms := sum(len(run["false_alarms"]) for run in (clean, *faults)):
        found.append(f"{alarms} false alarms")
    if not (clean["slots_checked"] and clean["bytes_checked"]):
        found.append("the clean run checked nothing")
    return found


def plain(text: str, style: str = "") -> Text:
    """Text that cannot steer a terminal."""
    return Text(printable(" ".join(text.split())), style=style)


def _place(place: Document) -> str:
    return f"{place['request_id']}, position {place['position']}, slot {place['slot']}"


def _fault_table(faults: list[Document]) -> Table:
    table = Table("fault", "found at", "differs", "after", "output", box=box.SIMPLE_HEAD, show_edge=False)
    for fault in faults:
        name = Text.assemble((fault["name"], "bold"), "\n", (fault["injected"]["what"], "dim"))
        output = "changed" if fault["tokens_changed"] else "same"
        if (found := fault["found"]) is None:
            table.add_row(name, Text("MISSED", style="bold red"), "", "", output)
            continue
        steps = found["step"] - fault["injected"]["step"]
        table.add_row(
            name,
            Text(_place(found).replace(", slot", ",\nslot"), style="green"),
            Text("\n".join(found["sources"] or found["reasons"])),
            f"{steps} step{'s' * (steps != 1)}",
            output,
        )
    for column in table.columns[1:]:
        column.no_wrap = True
    return table


def _show_answers(healing: Document, console: Console) -> None:
    console.print(Text("\n> ", style="dim") + plain(healing["prompt"]))
    same = (
        "the same tokens as the healthy run"
        if healing["tokens_restored"]
        else "other tokens than the healthy run"
    )
    for name, title, style in (
        ("healthy", "Healthy", "bold"),
        ("damaged", f"Damaged, without kvcanary: {healing['what']} at step {FAULT_STEP}", "bold red"),
        ("healed", f"Damaged, with kvcanary healing: {same}", "bold green"),
    ):
        console.print(Text(f"\n{title}", style=style))
        console.print(plain(healing[name]["text"]))


def show(document: Document, console: Console) -> None:
    clean = document["clean"]
    console.print(
        plain(f"{document['model']} on {document['device']}, transformers {document['transformers']}", "bold")
    )
    _show_answers(document["healing"], console)

    console.print(Text(f"\nClean run: {clean['violations']} violations", style="bold"))
    for line in (
        f"{clean['steps']} steps, {clean['slots_recorded']:,} slots recorded in all {document['layers']} layers",
        f"{clean['slots_checked']:,} records compared, {clean['bytes_checked'] / 2**20:,.1f} MiB hashed again",
        f"{clean['hits_audited']} cache hits and {clean['exits_audited']} finished requests audited",
        *(f"false alarm: {'+'.join(v['reasons'])} at {_place(v)}" for v in clean["false_alarms"][:5]),
    ):
        console.print(Text(f"  {line}"))

    console.print(Text(f"\nSmaller faults, put into the live engine after step {FAULT_STEP}\n", style="bold"))
    console.print(_fault_table(document["faults"]))
    if document["problems"]:
        console.print(Text(f"\nFAILED: {'; '.join(document['problems'])}", style="bold red"))
    else:
        console.print(
            Text(
                "\nEvery fault was located, with no false alarm, and the answer was healed.",
                style="bold green",
            )
        )
