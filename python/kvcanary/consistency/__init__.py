"""Does a live server answer the same from its cache as without it? See docs/check.md.

with connect("http://127.0.0.1:30000", flush=True) as server:
    report = run(server, build_scenarios(server))
assert report.verdict is Verdict.CONSISTENT, report.explain()
"""

from ._build import build_scenarios
from ._connect import connect
from ._errors import Interrupted, ServerError
from ._options import Options
from ._prompts import read_prompts
from ._report import Finding, Report, Verdict
from ._rules import LooseRule, MambaRule, RadixRule, Reuse
from ._runner import run
from ._scenarios import Sample, Scenario
from ._server import Server
from ._turn import Gaps, Turn
from ._verdict import Limits

__all__ = [
    "Finding",
    "Gaps",
    "Interrupted",
    "Limits",
    "LooseRule",
    "MambaRule",
    "Options",
    "RadixRule",
    "Report",
    "Reuse",
    "Sample",
    "Scenario",
    "Server",
    "ServerError",
    "Turn",
    "Verdict",
    "build_scenarios",
    "connect",
    "read_prompts",
    "run",
]
