"""Runs scenarios one after another and hands their turns to the verdict."""

from collections.abc import Callable, Sequence

from ._errors import Interrupted, NonFinite, ServerError
from ._options import Options
from ._report import Report
from ._rules import Rule
from ._scenarios import COLD, Scenario
from ._server import Server
from ._traffic import ScenarioRun
from ._verdict import Limits, judge


def run(
    server: Server,
    scenarios: Sequence[Scenario],
    options: Options | None = None,
    limits: Limits | None = None,
    *,
    rule: Rule | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> Report:
    """Run the scenarios and judge them. The cold ones give the noise floor, and run first.

    `rule` replaces `server.rule`. `progress` is called with the scenario's name, the steps done and the
    steps in all. A `ServerError` or `Interrupted` that ends the run carries a report of what was measured.
    """
    options, limits, rule = options or Options(), limits or Limits(), rule or server.rule
    scenarios = sorted(scenarios, key=lambda scenario: scenario.kind != COLD)
    names = [scenario.name for scenario in scenarios]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"scenarios: expected one or more, with different names, got {names}")
    runs = [ScenarioRun(server, scenario, options, rule) for scenario in scenarios]
    total, done = sum(each.steps for each in runs), 0

    def report(stopped: str | None = None, *, non_finite: bool = False) -> Report:
        turns = [turn for each in runs for turn in each.turns()]
        notes = [note for each in runs for note in each.notes()]
        return judge(server, scenarios, turns, options, limits, rule, notes, stopped, non_finite)

    try:
        samples = [sample for scenario in scenarios for sample in scenario.samples]
        server._check_token_id(max(max(ids) for s in samples for ids in (s.input_ids, *s.suffixes) if ids))
        server._check_temperature(options.temperature, tuple(samples[0].input_ids))
        for each in runs:
            for steps in each.perform():
                done += steps
                if progress:
                    progress(each.scenario.name, done, total)
    except KeyboardInterrupt:
        raise Interrupted(report("interrupted")) from None
    except NonFinite as error:
        return report(str(error), non_finite=True)
    except ServerError as error:
        error.report = report(str(error))
        raise
    return report()
