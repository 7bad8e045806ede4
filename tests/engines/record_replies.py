"""Rewrites tests/consistency/recorded. Runs only when named: ci/engines tests/engines/record_replies.py"""

import json

import pytest

from consistency.recording import FOLDER, small_check
from engines.faults import corruptible_sglang
from engines.servers import engines_folder, llama_cpp_server
from kvcanary.consistency import Verdict
from kvcanary.consistency._http import Http

# /server_info has hundreds of settings, some of them about the recording machine.
SERVER_INFO = (
    "version page_size max_total_num_tokens dp_size speculative_algorithm uses_mamba_radix_cache "
    "disaggregation_mode skip_tokenizer_init disable_radix_cache disable_overlap_schedule"
)


def shortened(path, text):
    try:
        reply = json.loads(text)
    except ValueError:
        return text
    if path == "/server_info":
        return {name: reply[name] for name in SERVER_INFO.split()}
    reply.pop("generation_settings", None)
    return reply


@pytest.fixture
def record(monkeypatch):
    exchanges, exchange = [], Http._exchange

    def recording_exchange(self, method, path, body, key):
        status, content = exchange(self, method, path, body, key)
        reply = shortened(path, content.decode())
        exchanges.append({"path": path, "request": body, "status": status, "reply": reply})
        return status, content

    def record(name, url, verdict):
        exchanges.clear()
        report = small_check(url)
        assert report.verdict is verdict, report.explain()
        text = "".join(json.dumps(each, separators=(",", ":")) + "\n" for each in exchanges)
        (FOLDER / f"{name}.jsonl").write_text(text.replace(f"{engines_folder()}/", ""))

    monkeypatch.setattr(Http, "_exchange", recording_exchange)
    return record


def test_record_sglang(record):
    with corruptible_sglang() as (server, fault):
        record("sglang", server.url, Verdict.CONSISTENT)
        with fault("wrong-page"):
            record("sglang-wrong-page", server.url, Verdict.INCONSISTENT)


def test_record_llama_cpp(record):
    with llama_cpp_server() as server:
        record("llama.cpp", server.url, Verdict.CONSISTENT)
