"""The functions of SGLang's softcap module, with their argument names, on kvcanary.logits."""

from torch import Tensor

from kvcanary.logits import softcap, softcap_


def softcap_inplace_logits(full_logits: Tensor, final_logit_softcapping: float) -> Tensor:
    return softcap_(full_logits, final_logit_softcapping)


def softcap_to_float32_logits(
    logits: Tensor, final_logit_softcapping: float | None, output: Tensor
) -> Tensor:
    if logits.ndim > 2:
        # `softcap` would take three axes for shards.
        softcap(logits.flatten(0, -2), final_logit_softcapping, out=output.view(-1, output.shape[-1]))
        return output
    return softcap(logits, final_logit_softcapping, out=output)


def cast_to_float32_logits(logits: Tensor, output: Tensor) -> Tensor:
    return softcap_to_float32_logits(logits, None, output)


def gathered_softcap_logits(
    gathered: Tensor, final_logit_softcapping: float | None, output: Tensor
) -> Tensor:
    rows, vocab_size = output.shape
    if rows != gathered.shape[1]:
        gathered = gathered[:, :rows]
    return softcap(gathered, final_logit_softcapping, out=output, vocab_size=vocab_size)
