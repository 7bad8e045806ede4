"""Mixed traffic under memory pressure. KVCANARY_SOAK_STEPS sets how long; a GPU does 100,000 in minutes."""

import itertools
import os
import random
from collections import Counter

import pytest

from promises import PAGE, Targets, prompt
from vllm_engine.environment import ON_GPU
from vllm_engine.environment import OPTIONS as COMMON
from vllm_engine.harness import Engine

STEPS = int(os.environ.get("KVCANARY_SOAK_STEPS", "150"))
BLOCKS = 12
OPTIONS = {
    "num_gpu_blocks_override": BLOCKS,
    "max_num_batched_tokens": 2 * PAGE + 8,
    "async_scheduling": True,
}
if ON_GPU:  # graphs for the steps with a prefill too, which are most
    OPTIONS["compilation_config"] = COMMON["compilation_config"] | {
        "cudagraph_mode": "FULL",
        "cudagraph_capture_sizes": [4, 8, 24, 48, OPTIONS["max_num_batched_tokens"]],
    }
LONGEST = 12
# Another batch, or a recomputation, rounds differently. Answers are compared only up to their first close call.
LEAST_MARGIN = 0.05


@pytest.fixture(scope="module")
def questions(models):
    """Prompts that share prefixes, each with what an undamaged engine answers."""
    from vllm import SamplingParams

    pick = random.Random(0)
    stems = [prompt(length, length) for length in (0, PAGE, 2 * PAGE + 5, 3 * PAGE)]
    prompts = [
        pick.choice(stems) + prompt(pick.randrange(1, PAGE), seed)
        for seed in range(min(16 + STEPS // 100, 400))
    ]
    params = SamplingParams(temperature=0, max_tokens=LONGEST, ignore_eos=True, logprobs=2)
    with Engine(models["llama"], "off") as engine:
        outputs = engine.llm.generate(
            [{"prompt_token_ids": tokens} for tokens in prompts], params, use_tqdm=False
        )
    found = []
    for tokens, output in zip(prompts, outputs, strict=True):
        tops = [sorted(entry.logprob for entry in step.values()) for step in output.outputs[0].logprobs]
        clear = len(list(itertools.takewhile(lambda top: top[-1] - top[-2] > LEAST_MARGIN, tops)))
        found += [(tokens, list(output.outputs[0].token_ids[:clear]))] if clear else []
    return found


def soak(engine, questions, fault_rate, steps=STEPS, seed=1):
    from vllm import SamplingParams

    pick, front, seen = random.Random(seed), engine.llm.llm_engine, Counter()
    expected, preempted, targets = {}, set(), Targets()
    for step in range(steps + 1000):
        if step >= steps and not expected:
            return seen | Counter(preempted=len(preempted))
        while step < steps and len(expected) < 6:
            tokens, answer = pick.choice(questions)
            last = answer[pick.randrange(len(answer))]
            by_token = pick.random() < 0.5
            answer = answer[: answer.index(last) + 1]
            params = SamplingParams(
                temperature=0,
                ignore_eos=True,
                max_tokens=LONGEST if by_token else len(answer),
                stop_token_ids=[last] if by_token else None,
            )
            name = f"{seed}-{step}-{len(expected)}"
            front.add_request(
                name, {"prompt_token_ids": tokens, "cache_salt": pick.choice([None, None, "a"])}, params
            )
            expected[name] = answer
        for output in front.step():
            if output.finished:
                answer, completion = expected.pop(output.request_id), output.outputs[0]
                outcome = "right" if list(completion.token_ids) == answer else "wrong"
                outcome = "failed" if completion.finish_reason == "error" else outcome
                seen[outcome] += 1
                if outcome == "wrong":
                    print(output.request_id, completion.token_ids, "instead of", answer)
        preempted.update(
            name for name, request in engine.scheduler.requests.items() if request.num_preemptions
        )
        if expected and pick.random() < 0.03:
            front.abort_request([name := pick.choice(sorted(expected))])
            del expected[name]
            seen["aborted"] += 1
        if pick.random() < fault_rate and targets.take(page := pick.randrange(1, BLOCKS), expected):
            pick.choice([engine.overwrite, engine.spoil_row])(page)
    raise AssertionError("some requests never ended")


def test_healthy_traffic_raises_no_alarm(models, questions):
    with Engine(models["llama"], "heal", **OPTIONS) as engine:
        seen, stats = soak(engine, questions, 0), engine.stats()
    print(dict(seen), stats)
    assert set(seen) == {"right", "aborted", "preempted"}
    assert (stats.violations_found, stats.faults) == (0, 0)
    assert stats.hits_audited > 0
    assert stats.exits_audited >= seen["right"]


def test_under_random_faults_a_request_is_right_or_fails(models, questions):
    with Engine(models["llama"], "off", **OPTIONS) as engine:
        assert soak(engine, questions, 0.15, steps=min(STEPS, 1000))["wrong"] > 0
    with Engine(models["llama"], "heal", **OPTIONS) as engine:
        seen, stats = soak(engine, questions, 0.15), engine.stats()
    print(dict(seen), stats)
    assert (seen["wrong"], stats.faults) == (0, 0)
    assert seen["right"] > seen["failed"] > 0
    assert stats.requests_healed > 0
