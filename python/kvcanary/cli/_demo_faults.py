"""The demo's runs of the engine, and the faults that it puts into them."""

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import transformers

from kvcanary import Reason
from kvcanary.cli._demo_models import Subject
from kvcanary.engine._hooks import Hooks
from kvcanary.integrations.transformers import EngineStats, EngineViolation, attach
from kvcanary.integrations.transformers._layout import Group, find_layout

PAGE_SIZE = 16
NEW_TOKENS = 32
FAULT_STEP = 12
VICTIM, NEIGHBOUR = "req_1", "req_2"
VICTIM_INDEX = 1
OVERWRITTEN = "a page overwritten with noise"


@dataclass(frozen=True)
class Damage:
    """What a fault did, and so what a violation has to say."""

    what: str
    position: int
    slot: int
    sources: tuple[str, ...]
    reason: Reason

    def is_located_by(self, violation: EngineViolation) -> bool:
        found = (violation.request_id, violation.position, violation.slot, violation.sources)
        return found == (VICTIM, self.position, self.slot, self.sources) and bool(
            self.reason & violation.reasons
        )


@dataclass(frozen=True)
class Target:
    """The victim's last full page, which no other request shares."""

    group: Group
    position: int

    def column(self) -> int:
        return self.position % (self.group.ring_size or self.position + 1) // PAGE_SIZE

    def page(self) -> int:
        return self.group.table(VICTIM)[self.column()]


def _bit_flip(target: Target) -> Damage:
    name, view = list(target.group.sources.items())[-1]
    view[target.page(), 5].view(-1).view(torch.uint8)[0] ^= 1
    slot = target.page() * PAGE_SIZE + 5
    return Damage(f"lowest bit of a number in {name}", target.position + 5, slot, (name,), Reason.BYTES)


def _lost_layer(target: Target) -> Damage:
    layer, views = list(target.group.layers.items())[len(target.group.layers) // 2]
    for view in views.values():
        view[target.page()] = 0
    slot = target.page() * PAGE_SIZE
    return Damage(f"layer {layer} of a page zeroed", target.position, slot, tuple(views), Reason.BYTES)


def _wrong_table_entry(target: Target) -> Damage:
    page = target.group.table(NEIGHBOUR)[target.column()]
    target.group.table(VICTIM)[target.column()] = page
    what = f"a page of {NEIGHBOUR} in the table"
    return Damage(what, target.position, page * PAGE_SIZE, (), Reason.TOKEN | Reason.CHAIN)


def overwrite_page(target: Target) -> Damage:
    noise = torch.Generator().manual_seed(0)
    for view in target.group.sources.values():
        view[target.page()] = (torch.randn(view.shape[1:], generator=noise) * 8).to(view)
    slot, sources = target.page() * PAGE_SIZE, tuple(target.group.sources)
    return Damage(OVERWRITTEN, target.position, slot, sources, Reason.BYTES)


Fault = Callable[[Target], Damage]
FAULTS: dict[str, Fault] = {
    "bit flip": _bit_flip,
    "lost layer": _lost_layer,
    "wrong table entry": _wrong_table_entry,
}


@dataclass(frozen=True)
class Outcome:
    tokens: list[list[int]]
    violations: list[EngineViolation]
    stats: EngineStats | None
    damage: Damage | None


def _inject(fault: Fault, processor: Any) -> Damage:
    groups = find_layout().groups(processor.cache)
    # Full attention if there is any, and of that the latest layers.
    group = max(groups, key=lambda group: (group.window is None, max(group.layers)))
    length = min(processor.scheduler.active_requests[name].position_offset for name in (VICTIM, NEIGHBOUR))
    damage = fault(Target(group, (length // PAGE_SIZE - 1) * PAGE_SIZE))
    if processor.model_device.type == "cuda":
        torch.cuda.synchronize()
    return damage


def _new_manager(subject: Subject) -> Any:
    engine: Any = transformers
    options = {field.name for field in dataclasses.fields(engine.ContinuousBatchingConfig)}
    longest = max(map(len, subject.prompts))
    config = engine.ContinuousBatchingConfig(
        **{"page_size" if "page_size" in options else "block_size": PAGE_SIZE},
        num_blocks=64 * len(subject.prompts),
        max_batch_tokens=longest,  # so that the later prompts wait, and hit the first one's pages
        max_blocks_per_request=0,  # flash decoding needs larger pages
        use_cuda_graph=False,
        use_async_batching=False,
    )
    generation = engine.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    return subject.model.init_continuous_batching(generation, config)


def serve(
    subject: Subject,
    fault: Fault | None,
    on_step: Callable[[], object],
    mode: Literal["off", "watch", "heal"] = "watch",
) -> Outcome:
    """Stream the answers from a new engine, with the fault put in after FAULT_STEP steps."""
    manager = _new_manager(subject)
    damage: list[Damage] = []

    def turn(original: Callable[..., Any], processor: Any, **options: Any) -> Any:
        if fault is not None and manager.current_batch == FAULT_STEP and not damage:
            damage.append(_inject(fault, processor))
        on_step()
        return original(processor, **options)

    Hooks().wrap(manager, "_generation_loop_body", turn)
    guard = (
        None if mode == "off" else attach(manager, on_violation="heal" if mode == "heal" else lambda _: None)
    )
    with guard or contextlib.nullcontext():
        names = [manager.add_request(prompt, streaming=True) for prompt in subject.prompts]
        manager.start()
        try:
            results = {result.request_id: result for result in _results(manager, len(names))}
        finally:
            manager.stop(hard_stop=True)
    for name in names:
        # Under `heal` a request that fails is a result to report.
        if name not in results or (results[name].error and mode != "heal"):
            raise RuntimeError(results[name].error if name in results else "the engine stopped early")
    tokens = [results[name].generated_tokens for name in names]
    return Outcome(
        tokens,
        guard.violations if guard else [],
        guard.stats() if guard else None,
        damage[0] if damage else None,
    )


def _results(manager: Any, count: int) -> list[Any]:
    results: list[Any] = []
    while len(results) < count and (manager.is_running() or not manager.output_router.output_queue.empty()):
        if (result := manager.get_result(timeout=0.1)) is not None and result.is_finished():
            results.append(result)
    return results
