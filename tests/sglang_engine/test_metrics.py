"""From damage in a real SGLang server to its own /metrics page, and to the cause that `kvcanary report` names."""

import httpx

from engines.servers import sglang_server
from report.watching import check_a_healed_flip, check_a_quiet_page, report, scrape
from tiny_models import _save_text_model

LAYERS = 20  # the plugin damages layer 17
CAUSES = {
    "overwritten pages": "write",
    "the last layers' values lost": "write",
    "another user's prefix": "tables",
    "NaN in one row": "unknown",
}


def test_damage_is_on_the_page_and_in_the_report(tmp_path):
    import sglang

    log, switch = tmp_path / "events.jsonl", tmp_path / "fault"
    environment = {"KVCANARY": "heal", "KVCANARY_LOG": str(log), "INJECT_FILE": str(switch)}
    _save_text_model(tmp_path / "model", "llama", {"num_hidden_layers": LAYERS})
    flags = (f"--model-path={tmp_path / 'model'}", "--enable-metrics", "--served-model-name=the-model")
    with sglang_server(*flags, env=environment, plugins=["inject"]) as server:

        def generate(first_token):
            body = {
                "input_ids": list(range(first_token, first_token + 24)),
                "sampling_params": {"max_new_tokens": 2},
            }
            reply = httpx.post(f"{server.url}/generate", json=body, timeout=300, trust_env=False)
            return reply.raise_for_status().json()["meta_info"]["id"]

        def hit_after(fault, first_token):
            """Returns the id of the request that hits the damage."""
            generate(first_token)
            log.unlink(missing_ok=True)
            switch.write_text(fault)
            return generate(first_token)

        generate(10)  # the other user
        check_a_quiet_page(scrape(server, bool), layers=LAYERS)
        request_id, engine = hit_after("one flipped bit", 50), f"SGLang {sglang.__version__}"
        bit = check_a_healed_flip(server, log, request_id=request_id, layer=17, engine=engine)
        assert (bit["source"], bit["byte"] % 2, bit["bit"], bit["now"]) == ("layers.17.v", 1, 6, 1)
        for number, (fault, cause) in enumerate(CAUSES.items(), 2):
            request_id = hit_after(fault, 50 * number)
            assert [(each["cause"], each["requests"]["healed"]) for each in report(log)] == [
                (cause, [request_id])
            ]
