"""`kvcanary check URL`: its options. The work is in _check_run, which `--help` does not import."""

import enum
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer


class Dialect(str, enum.Enum):
    AUTO = "auto"
    SGLANG = "sglang"
    VLLM = "vllm"
    LLAMA_CPP = "llama.cpp"


class Rule(str, enum.Enum):
    AUTO = "auto"
    RADIX = "radix"
    MAMBA = "mamba"
    LOOSE = "loose"


class Kind(str, enum.Enum):
    PREFILL_HIT = "prefill-hit"
    DECODE_HIT = "decode-hit"
    ABA = "aba"


def _panel(title: str) -> Any:
    def option(text: str, *names: str, **settings: Any) -> Any:
        # Inside Annotated, typer takes the first argument for a name.
        return typer.Option(*names or (...,), help=text, rich_help_panel=title, **settings)

    return option


_server, _traffic, _verdict, _output = map(_panel, ("Server", "Traffic", "Verdict", "Output"))


_QUICK = {"groups": 2, "prompt_tokens": 16, "max_new_tokens": 8}


def check(
    context: typer.Context,
    url: Annotated[str, typer.Argument(metavar="URL", help="The server, as http://HOST:PORT.")],
    flush: Annotated[bool, _server("Empty the server's cache without asking.", "--flush")] = False,
    dialect: Annotated[Dialect, _server("The kind of server.")] = Dialect.AUTO,
    model: Annotated[str | None, _server("The model to ask for; by default the first listed.")] = None,
    page_size: Annotated[int | None, _server("Tokens in a cache page; detected by default.", min=1)] = None,
    timeout: Annotated[float, _server("Seconds for one attempt at a request.")] = 120.0,
    retries: Annotated[int, _server("Further attempts after a time-out or a 5xx.", min=0)] = 2,
    quick: Annotated[
        bool, _traffic("A first look: --groups 2 --prompt-tokens 16 --max-new-tokens 8.", "--quick")
    ] = False,
    prompts: Annotated[
        Path | None, _traffic("JSON Lines (input_ids or text), or one prompt a line.", metavar="FILE")
    ] = None,
    scenario: Annotated[
        list[Kind] | None, _traffic("Run only this one, and cold for the floor. Repeatable.")
    ] = None,
    groups: Annotated[int | None, _traffic("Prompts to use: by default 4, or the whole file.", min=2)] = None,
    branches: Annotated[int, _traffic("Samples that share each prompt's prefix.", min=1)] = 2,
    turns: Annotated[int, _traffic("Turns in each conversation.", min=1)] = 2,
    prompt_tokens: Annotated[int, _traffic("Length of a built-in prefix.", min=2)] = 256,
    seed: Annotated[int, _traffic("Chooses the built-in text.")] = 0,
    max_new_tokens: Annotated[int, _traffic("Tokens to generate in each turn.", min=1)] = 32,
    temperature: Annotated[float, _traffic("Sampling temperature.")] = 1.0,
    batch_size: Annotated[int, _traffic("Requests in flight together.", min=1)] = 8,
    batch_delay: Annotated[float, _traffic("Seconds between batches.")] = 0.0,
    batched: Annotated[bool, _traffic("Send each batch as one request (SGLang).", "--batched")] = False,
    interleave: Annotated[
        bool, _traffic("Send every first branch, then every second.", "--interleave")
    ] = False,
    replay_batch_size: Annotated[int, _traffic("Replays in flight together.", min=1)] = 4,
    replay_tokens: Annotated[int, _traffic("Tokens of each turn to replay on llama.cpp.", min=1)] = 4,
    noise_factor: Annotated[float, _verdict("How many times the noise floor passes.")] = 4.0,
    noise_ceiling: Annotated[float, _verdict("The greatest mean KL of the floor itself.")] = 0.05,
    gap_ceiling: Annotated[float, _verdict("The greatest gap of any token, in nats.")] = 5.0,
    max_kl: Annotated[float | None, _verdict("Also fail a scenario whose mean KL is above this.")] = None,
    exact: Annotated[bool, _verdict("Fail on any difference (deterministic servers).", "--exact")] = False,
    rule: Annotated[Rule, _verdict("The rule for cached-token counts.")] = Rule.AUTO,
    mamba_chunk_size: Annotated[int, _verdict("For --rule mamba.", min=1)] = 64,
    mamba_track_interval: Annotated[int, _verdict("For --rule mamba.", min=1)] = 16,
    json: Annotated[bool, _output("Print the full report as JSON instead of the table.", "--json")] = False,
    plot: Annotated[
        Path | None, _output("Draw each token's gap against the noise floor.", metavar="FILE.png")
    ] = None,
) -> None:
    """Check that a live server answers the same from its cache as without it.

    It empties the cache first. For a server under traffic, or one that you suspect, use probe.

    Exit status: 0 consistent, 1 inconsistent, 2 error, 3 inconclusive.
    An API key is read from KVCANARY_API_KEY.
    """
    from kvcanary import consistency as c

    from . import _check_run
    from ._verdict_output import progress_bar

    def size(name: str, value: Any) -> Any:
        source = context.get_parameter_source(name)
        return _QUICK[name] if quick and source and source.name == "DEFAULT" else value

    def measure() -> c.Report:
        options = c.Options(
            max_new_tokens=size("max_new_tokens", max_new_tokens),
            temperature=temperature,
            batch_size=batch_size,
            batch_delay=batch_delay,
            replay_batch_size=replay_batch_size,
            replay_tokens=replay_tokens,
            interleave=interleave,
            batched=batched,
        )
        limits = c.Limits(
            noise_factor=noise_factor,
            noise_ceiling=noise_ceiling,
            gap_ceiling=gap_ceiling,
            max_kl=max_kl,
            exact=exact,
        )
        given = None if prompts is None else c.read_prompts(prompts)
        with _check_run.connect_with_consent(
            url,
            flush=flush,
            dialect=None if dialect is Dialect.AUTO else dialect.value,
            model=model,
            page_size=page_size,
            timeout=timeout,
            retries=retries,
        ) as server:
            scenarios = c.build_scenarios(
                server,
                given,
                groups=size("groups", groups),
                branches=branches,
                turns=turns,
                prompt_tokens=size("prompt_tokens", prompt_tokens),
                seed=seed,
            )
            if scenario:
                scenarios = [each for each in scenarios if each.kind in ("cold", *scenario)]
            rules: dict[Rule, Callable[[c.Reuse], tuple[int, int]]] = {
                Rule.AUTO: server.rule,
                Rule.RADIX: c.RadixRule(server.page_size),
                Rule.MAMBA: c.MambaRule(mamba_chunk_size, mamba_track_interval),
                Rule.LOOSE: c.LooseRule(),
            }
            with progress_bar() as progress:
                return c.run(server, scenarios, options, limits, rule=rules[rule], progress=progress)

    raise typer.Exit(_check_run.conclude(measure, as_json=json, plot=plot))
