from pathlib import Path

import pytest

from consistency.loopback import serve
from kvcanary.consistency import Options, _http, build_scenarios, connect, run


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    monkeypatch.setattr(_http, "FIRST_PAUSE", 0.001)
    monkeypatch.delenv("KVCANARY_API_KEY", raising=False)
    monkeypatch.delenv("KVCANARY_ADMIN_API_KEY", raising=False)
    # No test uses TLS, and loading the certificate bundle would be much of each one's time.
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(Path(__file__).parent))


@pytest.fixture
def check():
    """Runs scenarios, by default small built-in ones, against a toy engine and gives the report."""

    def check(engine, scenarios=None, *, limits=None, rule=None, connection=None, build=None, **options):
        with serve(engine) as url, connect(url, flush=True, **(connection or {})) as server:
            small = {"groups": 2, "prompt_tokens": 16, **(build or {})}
            options = Options(**{"max_new_tokens": 8, **options})
            return run(server, scenarios or build_scenarios(server, **small), options, limits, rule=rule)

    return check
