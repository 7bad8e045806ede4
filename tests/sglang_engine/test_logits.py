"""NaN or Inf in one request's logits, with a clean cache."""

import contextlib
import math
from unittest import mock

import pytest

from features import first_time, outcome
from promises import LONGER, NEW, PAGE, PAIR
from sglang_engine.harness import Engine

FIRST = len(PAIR["a"])
LENGTHS = [FIRST, 3 * PAGE, FIRST + NEW - 1]
"""At the first token, in the step that fills a page, and at the last token."""


@contextlib.contextmanager
def spoiling(engine, when, value=math.inf, columns=slice(7, 8)):
    """Spoils request a's first row in each step for which `when(its length)` holds. Yields those lengths."""
    runner, lengths = engine.scheduler.tp_worker.model_runner, []
    original = runner._forward_raw

    def forward(inputs, *args):
        output, rows = original(inputs, *args), inputs.req_pool_indices.tolist()
        if (request := engine.request("a")) and request.kv.req_pool_idx in rows:
            index, logits = rows.index(request.kv.req_pool_idx), output.logits_output.next_token_logits
            if when(length := int(inputs.seq_lens[index])):
                logits[index * len(logits) // len(rows), columns] = value
                lengths.append(length)
        return output

    with mock.patch.object(runner, "_forward_raw", forward):
        yield lengths


def serve(engine, when, *fault, prompts=PAIR, **sampling):
    engine.flush()
    with spoiling(engine, when, *fault) as lengths:
        answers = engine.generate(prompts, NEW, **sampling)
    assert lengths
    return answers


@pytest.fixture(scope="module")
def right(models):
    with Engine(models["llama"], "off") as engine:
        answers = engine.generate(PAIR, NEW)
        for length in LENGTHS:
            wrong = serve(engine, first_time(length))
            assert (wrong["a"] != answers["a"], wrong["b"]) == (True, answers["b"])
    return answers


@pytest.mark.parametrize("overlap", [False, True], ids=["plain loop", "overlap"])
def test_only_that_request_is_recomputed(models, right, overlap):
    faults = [(math.inf,), (math.nan,), (-math.inf, slice(None))]
    with Engine(models["llama"], "heal", overlap=overlap) as engine:
        for length, fault in zip(LENGTHS, faults, strict=True):
            assert serve(engine, first_time(length), *fault) == right
        assert outcome(engine) == (3, 3, 0)
        found = [(each["part"], each["request_id"][-1], each["position"]) for each in engine.events("damage")]
        assert found == [("logits", "a", length) for length in LENGTHS]
        answers = serve(engine, lambda length: length >= FIRST + 2)
        assert (answers["a"].failed, answers["a"].tokens, answers["b"]) == (
            True,
            right["a"].tokens[:2],
            right["b"],
        )


def test_rows_from_which_no_token_leaves_do_not_count(models, right):
    """Those of an unfinished prefill, and of the step that is in flight when a request ends."""
    with Engine(models["llama"], "heal", chunked_prefill_size=2 * PAGE) as engine:
        assert not serve(engine, lambda length: length < len(LONGER), prompts={"a": LONGER})["a"].failed
        stop = right["a"].tokens[1]
        answers = serve(engine, lambda length: length > FIRST + 1, stop_token=stop)
        assert (answers["a"].tokens, outcome(engine)) == (right["a"].tokens[:2], (0, 0, 0))


def test_what_a_client_has_the_sampler_do_is_no_finding(models):
    with Engine(models["llama"], "heal") as engine:
        assert engine.generate(PAIR, 2, logit_bias={"7": math.inf})["a"].tokens == [7, 7]
        assert not engine.generate(PAIR, NEW, temperature=0.7, top_k=5, frequency_penalty=1.0)["a"].failed
        assert outcome(engine) == (0, 0, 0)


def test_with_speculation(models, right):
    options = {
        "speculative_algorithm": "STANDALONE",
        "speculative_draft_model_path": models["llama"],
        "speculative_num_steps": 2,
        "speculative_eagle_topk": 1,
        "speculative_num_draft_tokens": 3,
    }
    options |= {"attention_backend": "triton", "page_size": 1}
    with Engine(models["llama"], "off", **options) as engine:
        assert serve(engine, first_time(FIRST + 1))["a"] != right["a"]
    with Engine(models["llama"], "heal", **options) as engine:
        assert serve(engine, first_time(FIRST + 1)) == right
        assert outcome(engine) == (1, 1, 0)
