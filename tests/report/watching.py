"""What an operator sees of a real server."""

import json
import subprocess
import sys
import time

import httpx
from prometheus_client.parser import text_string_to_metric_families


def scrape(server, until):
    """kvcanary's series by name and own label, such as "findings_total bytes", once `until` holds for them."""
    deadline = time.monotonic() + 60
    while True:
        page = httpx.get(f"{server.url}/metrics", timeout=60, trust_env=False).raise_for_status().text
        series = {}
        for family in text_string_to_metric_families(page):
            for name, labels, value, *_ in family.samples if family.name.startswith("kvcanary_") else ():
                assert (labels.pop("model_name"), labels.pop("engine")) == ("the-model", "0")
                series[" ".join([name.removeprefix("kvcanary_"), *labels.values()])] = value
        if until(series) or time.monotonic() > deadline:
            return series
        time.sleep(0.3)


def report(log):
    done = subprocess.run([sys.executable, "-m", "kvcanary", "report", "--json", log], capture_output=True)
    assert (done.returncode, done.stderr) == (1, b""), done
    return json.loads(done.stdout)["incidents"]


def check_a_quiet_page(series, layers):
    assert (series["guard_on heal"], series["findings_total bytes"]) == (1, 0)
    assert (series["requests_healed_total"], series[f"layer_findings_total {layers - 1}"]) == (0, 0)


def check_a_healed_flip(server, log, *, request_id, layer, engine):
    """Returns the bit that the report names."""
    series = scrape(server, lambda series: series["requests_healed_total"] and series["slots_checked_total"])
    risen = {name: value for name, value in series.items() if value and "findings_total" in name}
    assert risen == {"findings_total bytes": 1, f"layer_findings_total {layer}": 1}, risen
    names = ("requests_healed_total", "requests_failed_total", "flipped_bits_total", "guard_on heal")
    assert [series[name] for name in names] == [1, 0, 1, 1], series
    assert min(series["steps_total"], series["slots_checked_total"]) > 0
    (incident,) = report(log)
    assert (incident["cause"], incident["layers"], incident["models"]) == ("hardware", [layer], ["the-model"])
    assert (incident["requests"]["healed"], incident["engines"]) == ([request_id], [engine])
    return incident["bits"][0]
