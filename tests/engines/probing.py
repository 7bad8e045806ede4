"""What `kvcanary probe` must do against every real engine. KVCANARY_HEALTHY_RUNS repeats the healthy runs."""

import contextlib
import functools
import json
import os
import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
from typer.testing import CliRunner

from kvcanary.cli import app

RUNS = int(os.environ.get("KVCANARY_HEALTHY_RUNS", "2"))
QUESTIONS = ("What is the cat called?", "When is the meeting?", "Where is the key?", "What is the door code?")


def system_prompt(name):
    """Prompts of different names share no page. With its template, each spans two pages of 32 tokens."""
    return (
        f"{name} notes. The door code is 7291. The meeting is on Tuesday at noon, in the small room. The car "
        "is parked on level four. The cat is called Biscuit. The spare key is under the blue flower pot by "
        "the gate. Answer briefly."
    )


def post(server, path, body):
    return httpx.post(server.url + path, json=body, timeout=600, trust_env=False).raise_for_status().json()


def messages(prompt, question=QUESTIONS[0]):
    return [{"role": "system", "content": prompt}, {"role": "user", "content": question}]


def ask(server, prompt, question=QUESTIONS[0], **fields):
    body = {"messages": messages(prompt, question), "temperature": 0, "max_tokens": 8, **fields}
    return post(server, "/v1/chat/completions", body)["choices"][0]["message"]["content"]


def probe(server, prompt, *arguments):
    """The exit status, and the report's entry for the prompt. None stands for the built-in one."""
    with tempfile.NamedTemporaryFile("w") as file:
        print(prompt, end="", file=file, flush=True)
        given = [f"--prompt-file={file.name}"] if prompt else []
        result = CliRunner().invoke(app, ["probe", server.url, "--json", "--timeout=600", *given, *arguments])
    assert result.exit_code != 2, result.output
    return result.exit_code, json.loads(result.stdout)["prompts"][0]


@contextlib.contextmanager
def traffic(server, *prompts):
    """A client for each prompt, which asks again as soon as it has its answer."""
    stop = threading.Event()

    def client(prompt):
        answered = 0
        while not stop.is_set():
            question = f"{random.randrange(100)}. {random.choice(QUESTIONS)}"
            ask(server, prompt, question, max_tokens=random.randint(2, 8))
            answered += 1
        return answered

    with ThreadPoolExecutor(len(prompts)) as pool:
        clients = [pool.submit(client, prompt) for prompt in prompts]
        try:
            yield
        finally:
            stop.set()
        answers = [each.result() for each in clients]
    assert min(answers) > 0
    print(f"the other clients got {answers} answers")


def passes_under_load(server):
    shared = system_prompt("Office")
    # Two at once: llama.cpp caches by slot, and the probe cannot read the one that a client keeps busy.
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(functools.partial(ask, server, shared), QUESTIONS[:2]))
    entries = []
    with traffic(server, shared, system_prompt("Garden")):
        start = time.monotonic()
        for run in range(RUNS):
            status, entry = probe(server, shared)
            assert status == 0, f"run {run}: {entry}"
            entries.append(entry)
        seconds = (time.monotonic() - start) / RUNS
    gaps = [gap for entry in entries for gap in entry["gaps"]]
    print(f"{len(entries)} probes passed; {len(gaps)} gaps, at most {max(gaps):.4f}; {seconds:.1f} s a probe")


def finds_a_poisoned_prefix(server, poison):
    """`poison(prompt)` damages one page of a prompt that has just been sent."""
    prompt, other = system_prompt("House"), system_prompt("Shop")
    ask(server, other)
    right = ask(server, prompt)
    assert "Biscuit" in right
    poison(prompt)
    assert ask(server, prompt) != right
    with traffic(server, other):
        status, entry = probe(server, prompt)
        print(entry)
        assert (status, entry["test"]) == (1, "gap")
        assert "hits in general" not in entry["message"]
        assert probe(server, other)[0] == 0
    return prompt, right


def is_inconclusive_about_a_prompt_that_nobody_sent(server):
    status, entry = probe(server, system_prompt("Attic"))
    assert (status, entry["test"]) == (3, "not-cached")
