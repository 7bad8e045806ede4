"""From damage in a real vLLM to its own /metrics page, and to the cause that `kvcanary report` names."""

import sys

import httpx
import pytest
import torch

from engines.servers import serve
from promises import PAGE
from report.server import incidents_in
from report.watching import check_a_healed_flip, check_a_quiet_page, scrape
from vllm_engine.environment import OPTIONS
from vllm_engine.harness import Engine
from vllm_engine.test_server import flag

PROMPT = list(range(3, 3 + 2 * PAGE + 5))


class Flip:
    """A worker extension."""

    @torch.inference_mode()
    def flip_bit(self):
        """In every layout, a page ends with values of its last token."""
        block = int(self.model_runner.block_tables.input_block_tables[0][0, 0])
        self.model_runner.kv_caches[1][block].view(torch.uint8)[-1, -1, -1] ^= 2


def vllm_serve(model, options, **environment):
    options = (
        OPTIONS | options | {"dtype": "float32", "block_size": PAGE, "max_model_len": 256, "max_num_seqs": 4}
    )
    options |= {"kv_cache_memory_bytes": 2**23, "served_model_name": "the-model", "skip_tokenizer_init": True}
    options["worker_extension_cls"] = "vllm_engine.test_metrics.Flip"
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
    environment |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    return serve([*command, *(flag(*option) for option in options.items())], environment, "/health")


def post(server, route, **body):
    return httpx.post(server.url + route, json=body, timeout=300, trust_env=False).raise_for_status()


def complete(server):
    return post(server, "/v1/completions", prompt=PROMPT, max_tokens=3, temperature=0).json()["id"]


@pytest.mark.parametrize("options", [{"disable_log_stats": True}, {"api_server_count": 2}], ids=str)
def test_a_flipped_bit_is_on_the_page_and_in_the_report(models, tmp_path, options):
    import vllm

    log = tmp_path / "events.jsonl"
    with vllm_serve(models["llama"], options, KVCANARY="heal", KVCANARY_LOG=str(log)) as server:
        check_a_quiet_page(scrape(server, bool), layers=4)
        complete(server)
        post(server, "/collective_rpc", method="flip_bit")
        # Each prompt of a completion is a request.
        request_id, engine = f"{complete(server)}-0", f"vLLM {vllm.__version__}"
        bit = check_a_healed_flip(server, log, request_id=request_id, layer=1, engine=engine)
    assert (bit["slot"] % PAGE, bit["byte"] % 4, bit["bit"]) == (PAGE - 1, 3, 1)


@torch.inference_mode()
def _damage(worker, kind, block, other):
    caches = worker.model_runner.kv_caches
    if kind == "zeros":
        caches[1][block] = 0
    elif kind == "another page":
        caches[1][block] = caches[1][other]
    else:
        for cache in caches[: len(caches) if kind == "noise" else 1]:
            cache[block].normal_()


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("zeros", "write"), ("another page", "write"), ("noise", "write"), ("noise in one layer", "unknown")],
)
def test_the_cause_of_damage_to_a_cached_prefix(models, kind, cause):
    with Engine(models["llama"], "heal") as engine:
        engine.generate({"a": PROMPT}, 3)
        engine.core.collective_rpc(_damage, args=(kind, engine.page("a", 0), engine.page("a", PAGE)))
        engine.generate({"b": PROMPT}, 3)
        assert [(each["cause"], each["requests"]["healed"]) for each in incidents_in(engine._log)] == [
            (cause, ["1/b"])
        ]


def test_a_model_that_overflows(models):
    with Engine(models["llama"], "heal") as engine:
        engine.llm.apply_model(
            lambda model: model.model.layers[0].post_attention_layernorm.weight.data.fill_(3e38).numel()
        )
        assert engine.generate({"a": PROMPT}, 3)["a"].failed
        assert [(each["cause"], each["layers"]) for each in incidents_in(engine._log)] == [("model", [1])]
