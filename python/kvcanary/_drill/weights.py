"""Faults and healthy traffic in weights, scales and logits."""

from functools import partial

import torch

from kvcanary import Reason, Seal, logits
from kvcanary._drill.engine import Engine, Request
from kvcanary._drill.faults import Answer, Trial, fault
from kvcanary._drill.healthy import healthy


def _sealed_model(engine: Engine) -> tuple[dict[str, torch.Tensor], Seal]:
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    model = {
        "layer0.weight": draw(512, 256).to(engine.device, engine.dtype),
        "layer1.weight": draw(256, 512).to(engine.device, torch.float8_e4m3fn).t(),
        "layer1.k_scale": torch.tensor(0.02, device=engine.device),
        "rotary.cache": draw(128, 64).to(engine.device),
    }
    seal = Seal(model, scrub_period=engine.scrub_period, on_violation=lambda violation: None)
    engine.watchers = [seal]
    seal.check()
    return model, seal


@fault(36, "weights change outside an update", by_scrub=True)
def _flipped_weight(engine: Engine) -> Trial:
    model, seal = _sealed_model(engine)
    model["layer0.weight"].view(torch.uint8)[300, 7] ^= 1
    return Trial(seal.check, Reason.BYTES, sources=("layer0.weight",))


@fault(36, "weights change outside an update", by_scrub=True)
def _zeros_after_sleep(engine: Engine) -> Trial:
    model, seal = _sealed_model(engine)
    model["rotary.cache"].data = torch.zeros_like(model["rotary.cache"])
    return Trial(seal.audit, Reason.BYTES, sources=("rotary.cache",))


@fault(37, "the cache's scale is reset under it")
def _reset_scale(engine: Engine) -> Trial:
    model, seal = _sealed_model(engine)
    model["layer1.k_scale"].fill_(1.0)
    return Trial(seal.check, Reason.BYTES, sources=("layer1.k_scale",), last_good_step=1)


def _bad_logits(columns: slice, value: float, engine: Engine) -> Answer:
    rows = torch.zeros(3, 1000, dtype=engine.dtype, device=engine.device)
    rows[0, 900:] = -torch.inf  # a mask
    rows[1, columns] = value
    return Answer(
        lambda: "non_finite: row 1" if logits.non_finite_rows(rows).tolist() == [False, True, False] else None
    )


for _case in [(slice(5, 6), torch.nan), (slice(999, None), torch.inf), (slice(None), -torch.inf)]:
    fault(38, "NaN or Inf after the last KV store")(partial(_bad_logits, *_case))


@healthy("a weight update, and weights that come back from sleep elsewhere")
def _weight_update(engine: Engine) -> list[Request]:
    model, seal = _sealed_model(engine)
    model["layer0.weight"].mul_(2)
    seal.update(["layer0.weight"])
    for tensor in model.values():
        tensor.data = tensor.clone()
    seal.check()
    seal.audit()
    return []
