"""From hidden states or raw logits to what a server returns: softcap, logprobs and the logits processor."""

from kvcanary.logits._ops import softcap, softcap_, token_logprobs

__all__ = ["softcap", "softcap_", "token_logprobs"]
