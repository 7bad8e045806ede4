"""Which of SGLang's functions are replaced, and who calls them."""

from kvcanary.integrations._call_sites import CallSite, Function, replace
from kvcanary.integrations.sglang._canary import _softcap
from kvcanary.integrations.sglang._kernels import _logprobs, _planner

_LOGITS, _LOGPROBS = "sglang.srt.layers.logits_processor", "sglang.srt.layers.logprob_processor"
_SHARDS = "sglang.srt.distributed.device_communicators.vocab_exchange"
_SOFTCAP, _COMPRESS = "sglang.kernels.ops.activation.softcap", "sglang.kernels.ops.attention.dsv4.compress"


def _site(module: str, ours: Function, caller: str) -> CallSite:
    return CallSite(module, ours.__name__, ours, (caller,))


_SITES = (
    _site("sglang.srt.layers.logsumexp", _logprobs.row_logsumexp_topk, _LOGPROBS),
    _site(_LOGPROBS, _logprobs.compute_row_log_normalizer, _LOGPROBS),
    _site(_LOGPROBS, _logprobs.get_top_logprobs, _LOGPROBS),
    _site(_SOFTCAP, _softcap.softcap_inplace_logits, _LOGITS),
    _site(_SOFTCAP, _softcap.softcap_to_float32_logits, _LOGITS),
    _site(_SOFTCAP, _softcap.cast_to_float32_logits, _LOGITS),
    _site(_SOFTCAP, _softcap.gathered_softcap_logits, _SHARDS),
    _planner.LoaderSite(_COMPRESS, "_jit_compress_plan_module", _planner.calls, (_COMPRESS,)),
)


def install() -> None:
    replace(_SITES)
