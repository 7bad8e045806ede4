"""The processor against transformers' own logits and logprobs."""

import pytest
import torch
from torch.testing import assert_close

from kvcanary.logits import LogitsProcessor, LogprobRequest, Prefill

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.large


@torch.no_grad()
def check(model, prompts, cap):
    """Each prompt runs alone in transformers, and all of them as one ragged batch in the processor."""
    hidden = torch.cat([model.model(ids[None]).last_hidden_state[0] for ids in prompts])
    requests = [
        LogprobRequest(prompts[0][1:], top_k=5),
        LogprobRequest(prompts[1][4:], start=3, top_k=5, temperature=0.7, top_p=0.6),
    ]
    processor = LogitsProcessor(model.config.vocab_size, cap=cap, chunk_rows=6)
    got = processor(hidden, model.lm_head, Prefill([len(ids) for ids in prompts], logprobs=requests))

    for ids, request, result, last in zip(
        prompts, requests, got.logprobs, got.next_token_logits, strict=True
    ):
        logits = model(ids[None]).logits[0]
        assert_close(last, logits[-1], rtol=0, atol=2e-4)
        scores = transformers.TemperatureLogitsWarper(request.temperature)(None, logits[request.start :])
        want = transformers.TopPLogitsWarper(request.top_p)(None, scores).log_softmax(1)
        assert_close(
            result.next_tokens, want.gather(1, request.next_tokens[:, None])[:, 0], rtol=0, atol=2e-4
        )
        top = want.topk(5)
        assert_close(result.top, top.values, rtol=0, atol=2e-4)
        assert torch.equal(result.top_ids[top.values.isfinite()], top.indices[top.values.isfinite()])
    return got


def test_smollm2(device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    except OSError as error:
        pytest.skip(f"{name} cannot be loaded: {error}")
    texts = [
        "The capital of Germany is Berlin. The capital of France is",
        "One, two, three, four, five, six,",
    ]
    got = check(model, [torch.tensor(tokenizer.encode(text), device=device) for text in texts], cap=None)
    assert tokenizer.batch_decode(got.next_token_logits.argmax(1, keepdim=True)) == [" Paris", " seven"]


def test_gemma2_with_a_cap_that_bites(device):
    config = transformers.Gemma2Config(
        vocab_size=989,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        head_dim=16,
        initializer_range=1.0,
    )
    model = transformers.Gemma2ForCausalLM(config).eval().to(device)
    prompts = [torch.randint(1, 989, (n,)).to(device) for n in (11, 9)]
    got = check(model, prompts, cap=config.final_logit_softcapping)
    assert got.next_token_logits.max() > config.final_logit_softcapping / 2
