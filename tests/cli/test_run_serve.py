"""`kvcanary run -- transformers serve`, on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import httpx
import pytest
import torch

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
for package in ("fastapi", "uvicorn", "openai", "accelerate"):
    pytest.importorskip(package)

RUN = [sys.executable, "-m", "kvcanary", "run", "--"]
SERVE = [sys.executable, "-m", "transformers.cli.transformers", "serve"]
OPTIONS = ["--continuous-batching", "--device", "cpu", "--cb-block-size", "16", "--cb-num-blocks", "32"]
OPTIONS += ["--cb-max-batch-tokens", "64"]
NEW_TOKENS = 12

# The user's own sitecustomize. While its file exists, it spoils the first page of the next cache hit, or a weight.
FAULT = """
import os, sys, threading

def spoil_next_hit(cache, model):
    search = cache.search_prefix_match

    def search_and_spoil(request_id, tokens):
        length = search(request_id, tokens)
        if length and os.path.exists(TRIGGER):
            what = open(TRIGGER).read()
            os.remove(TRIGGER)
            if what == "weight":
                model.model.norm.weight.data.neg_()
            elif hasattr(cache, "cache_allocators"):
                (allocator,) = cache.cache_allocators.values()
                allocator._copy_view[allocator.block_table[request_id][0]].fill_(0x42)
            else:
                start = cache.group_cache_managers[0].block_table[request_id][0] * cache.block_size
                for tensor in cache.key_cache + cache.value_cache:
                    tensor[start : start + cache.block_size] = 48
        return length

    cache.search_prefix_match = search_and_spoil

def start(thread, start=threading.Thread.start):
    manager = sys._getframe(1).f_locals.get("self")
    if type(manager).__name__ == "ContinuousBatchingManager":
        if manager.batch_processor is None:
            manager.warmup()
        spoil_next_hit(manager.batch_processor.cache, manager.model)
    start(thread)

threading.Thread.start = start
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    sizes = {"vocab_size": 200, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, initializer_range=0.2, eos_token_id=199)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{i}": i for i in range(200)}, unk_token="w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(
        folder
    )
    return str(folder)


class Server:
    def __init__(self, client, model, folder):
        self.client, self._model, self._folder = client, model, folder

    def ask(self, question, *, stream):
        """The id and the text of the answer."""
        content = " ".join(f"w{(7 * i + question) % 190 + 3}" for i in range(40))
        body = {"model": self._model, "messages": [{"role": "user", "content": content}], "stream": stream}
        reply = self.client.post(
            "/v1/chat/completions", json=body | {"max_tokens": NEW_TOKENS, "temperature": 0}
        )
        assert reply.status_code == 200, reply.text
        if not stream:
            return reply.json()["id"], reply.json()["choices"][0]["message"]["content"]
        chunks = [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]
        return chunks[0]["id"], "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)

    def is_healthy(self):
        """5.27 stops serving once its engine has."""
        try:
            return self.client.get("/health").is_success
        except httpx.TransportError:
            return False

    def ask_with_damage(self, question, *, stream, what="page"):
        (trigger := self._folder / "trigger").write_text(what)
        answer = self.ask(question, stream=stream)
        assert not trigger.exists(), "the fault was not put in"
        return answer


@contextlib.contextmanager
def serving(launcher, folder, model, *options):
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(f"TRIGGER = {str(folder / 'trigger')!r}\n{FAULT}")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
        "KVCANARY_LOG": str(folder / "events"),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [
        *launcher,
        *SERVE,
        *filter(None, [model]),
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        *options,
    ]
    with (
        (folder / "output").open("w") as output,
        subprocess.Popen(command, env=environment, stdout=output, stderr=output) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
    ):
        try:
            deadline = time.monotonic() + 180
            while True:
                assert process.poll() is None, (folder / "output").read_text()
                assert time.monotonic() < deadline, (folder / "output").read_text()
                with contextlib.suppress(httpx.TransportError):
                    client.get("/health")
                    break
                time.sleep(0.1)
            yield Server(client, model, folder)
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()


@pytest.mark.large
def test_a_damaged_server_gives_the_right_text_and_names_the_clients_request(model, tmp_path):
    questions, right = {0: False, 1: True}, {}
    with serving([], tmp_path / "plain", model, *OPTIONS) as server:
        for question, stream in questions.items():
            _, right[question] = server.ask(question, stream=stream)
            assert server.ask_with_damage(question, stream=stream)[1] != right[question]
    ids = []
    with serving(RUN, tmp_path / "guarded", model, *OPTIONS) as server:
        for question, stream in questions.items():
            assert server.ask(question, stream=stream)[1] == right[question]
            request_id, text = server.ask_with_damage(question, stream=stream)
            assert text == right[question]
            ids.append(request_id)
    events = [json.loads(line) for line in (tmp_path / "guarded/events").read_text().splitlines()]
    assert [(event["event"], event.get("request_id")) for event in events] == [
        ("started", None),
        *((kind, request_id) for request_id in ids for kind in ("damage", "healed")),
    ]
    assert (events[0]["sealed"], events[0]["unguarded"][-1]) == (21, "buffers")
    output = (tmp_path / "guarded/output").read_text()
    assert output.count("guarding transformers in mode heal") == 1
    assert f"healing request {ids[1]!r}" in output
    assert "UNGUARDED" not in output


@pytest.mark.large
def test_a_changed_weight_fails_the_request_and_the_health_check(model, tmp_path, monkeypatch):
    with serving([], tmp_path / "plain", model, *OPTIONS) as server:
        _, right = server.ask(0, stream=False)
        assert server.ask_with_damage(0, stream=False, what="weight")[1] != right
    monkeypatch.setenv("KVCANARY_SCRUB_PERIOD", "1")
    with serving(RUN, tmp_path / "guarded", model, *OPTIONS) as server:
        assert (server.ask(0, stream=False)[1], server.is_healthy()) == (right, True)
        with pytest.raises(AssertionError, match=r"assert 50[03] == 200"):
            server.ask_with_damage(0, stream=False, what="weight")
        deadline = time.monotonic() + 30
        while server.is_healthy():
            assert time.monotonic() < deadline
            time.sleep(0.1)
    assert '"weights_damaged"' in (tmp_path / "guarded/events").read_text()


@pytest.mark.large
def test_a_server_without_continuous_batching_is_called_unguarded_as_it_starts(tmp_path):
    with serving(RUN, tmp_path / "server", None):
        output = (tmp_path / "server/output").read_text()
    assert (
        "this server is UNGUARDED: only continuous batching is guarded. Pass --continuous-batching" in output
    )
