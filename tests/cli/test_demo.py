import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from kvcanary import Batch
from kvcanary.cli import app
from kvcanary.engine._rank import RankGuard

transformers = pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def keep_verbosity():
    before = transformers.logging.get_verbosity()
    yield
    transformers.logging.set_verbosity(before)


def demo(*arguments):
    return CliRunner().invoke(app, ["demo", *arguments], env={"COLUMNS": "80"}, catch_exceptions=False)


def check_success(document, last_layer):
    assert document["clean"]["violations"] == 0
    assert document["clean"]["slots_checked"] > 1000
    assert document["clean"]["hits_audited"] == 2
    assert document["device"] == (torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu")
    assert [(fault["name"], fault["caught"]) for fault in document["faults"]] == [
        ("bit flip", True),
        ("lost layer", True),
        ("wrong table entry", True),
    ]
    assert document["faults"][0]["found"]["sources"] == [f"layer{last_layer}.v"]
    healing = document["healing"]
    assert healing["damaged"]["tokens"] != healing["healthy"]["tokens"]
    assert (healing["requests_healed"], healing["requests_failed"], healing["found"]["step"]) == (1, 0, 13)
    # On a GPU the real model runs in 16-bit floats, whose rounding depends on the batch.
    assert healing["healed"] == healing["healthy"] or (torch.cuda.is_available() and last_layer > 3)


def test_json_is_all_that_a_process_prints():
    command = [sys.executable, "-m", "kvcanary", "demo", "--model", "tiny", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    check_success(json.loads(result.stdout), last_layer=3)
    assert "Clean run" in result.stderr


@pytest.mark.large
def test_the_real_model():
    result = demo("--json")
    assert result.exit_code == 0, result.output
    document = json.loads(result.stdout)
    check_success(document, last_layer=29)
    assert "Paris" in document["clean"]["outputs"][0]["text"]


def test_the_table_fits_80_columns():
    result = demo("--model", "tiny")
    assert result.exit_code == 0
    assert max(map(len, result.stdout.splitlines())) <= 80
    assert "…" not in result.stdout
    for text in ("0 violations", "req_1, position", "layer3.v", "layer2.k", "Every fault was located"):
        assert text in result.stdout


def test_a_failure_to_heal_exits_1(monkeypatch):
    monkeypatch.setattr("kvcanary.engine._supervisor.MOST_HITS", 1)
    result = demo("--model", "tiny", "--json")
    assert (result.exit_code, json.loads(result.stdout)["problems"]) == (
        1,
        ["the overwritten page was not healed"],
    )


@pytest.mark.parametrize(("chosen", "threads"), [(None, 1), ("2", 2)])
def test_it_uses_one_thread_unless_the_user_has_chosen(monkeypatch, chosen, threads):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", chosen) if chosen else monkeypatch.delenv(
        "OMP_NUM_THREADS", raising=False
    )
    seen, before = [], torch.get_num_threads()
    monkeypatch.setattr(
        "kvcanary.cli._demo_models.load", lambda *_: seen.append(torch.get_num_threads()) or 1 / 0
    )
    torch.set_num_threads(2)
    try:
        demo()
        assert (seen, torch.get_num_threads()) == ([threads], 2)
    finally:
        torch.set_num_threads(before)


def begin_with(edit, begin=RankGuard.begin):
    return lambda rank, names, batches, audit: begin(rank, names, list(map(edit, batches)), None)


def test_a_miss_exits_1(monkeypatch):
    def without_requests(batch):
        none = batch.prefix_lens[:0]
        fields = dict.fromkeys(("prefix_lens", "tokens", "positions", "slots"), none)
        return Batch(block_table=batch.block_table[:0], query_starts=none.new_zeros(1), **fields)

    monkeypatch.setattr(RankGuard, "begin", begin_with(without_requests))
    result = demo("--model", "tiny")
    assert result.exit_code == 1
    assert result.stdout.count("MISSED") == 3
    assert "checked nothing" in " ".join(result.stdout.split())


def test_a_false_alarm_exits_1(monkeypatch):
    def with_other_tokens(batch):
        return replace(batch, tokens=batch.tokens + 1)

    monkeypatch.setattr(RankGuard, "begin", begin_with(with_other_tokens))
    result = demo("--model", "tiny", "--json")
    assert result.exit_code == 1
    assert json.loads(result.stdout)["clean"]["violations"] > 0


@pytest.mark.parametrize("name", ["empty", "no such \x1b[2J[bold]folder"])
def test_a_bad_model_exits_2(tmp_path, name):
    (tmp_path / "empty").mkdir()
    result = demo("--model", str(tmp_path / name), "--json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert f"cannot load --model {str(tmp_path / name)!r}" in result.stderr
    assert "\x1b[2J" not in result.stderr


def test_a_model_without_its_tokenizer_exits_2(tmp_path):
    sizes = {"vocab_size": 8, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.AutoConfig.for_model("gpt2", **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    result = demo("--model", str(tmp_path))
    assert result.exit_code == 2
    assert "tokenizer" in result.stderr


@pytest.mark.parametrize("package", ["transformers", "psutil"])
def test_a_missing_extra_exits_2(monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    result = demo()
    assert result.exit_code == 2
    assert "pip install '.[transformers]'" in result.stderr


def test_other_commands_do_not_import_transformers():
    check = "import sys, kvcanary.cli; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
