"""From hidden states or raw logits to what a server returns: softcap, logprobs and the logits processor."""

from kvcanary.logits._finite import non_finite_rows
from kvcanary.logits._logprobs import LogprobRequest, Logprobs
from kvcanary.logits._modes import Decode, FullLogits, ItemScoring, Prefill
from kvcanary.logits._ops import TokenScores, softcap, softcap_, token_logprobs, token_scores
from kvcanary.logits._processor import LogitsOutput, LogitsProcessor

__all__ = [
    "Decode",
    "FullLogits",
    "ItemScoring",
    "LogitsOutput",
    "LogitsProcessor",
    "LogprobRequest",
    "Logprobs",
    "Prefill",
    "TokenScores",
    "non_finite_rows",
    "softcap",
    "softcap_",
    "token_logprobs",
    "token_scores",
]
