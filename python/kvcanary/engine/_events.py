"""What the operator is told: ordinary logging, and the JSON lines of KVCANARY_LOG."""

import contextlib
import functools
import logging
import operator
import os
import secrets
import socket
import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kvcanary._lines import LineWriter
from kvcanary._text import spans
from kvcanary.engine._evidence import Content, Evidence
from kvcanary.engine._groups import Block
from kvcanary.engine._report import BadWeights
from kvcanary.engine._results import EngineStats, EngineViolation
from kvcanary.engine._tally import Tally
from kvcanary.guard._alerts import RateLimitedLog, logger
from kvcanary.guard._results import Damage, reason_names

_FORMAT_VERSION = 2
_REMEMBERED = 4096


def show_logs() -> None:
    """Engines set up only their own loggers, and Python's default would hide the start-up line."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s [kvcanary] %(message)s"))
        logger.addHandler(handler)


def _tell_launcher() -> None:
    """`kvcanary run` warns of an unguarded server for as long as the file that it names here stays empty."""
    if path := os.environ.get("KVCANARY_RUN_MARKER"):
        with contextlib.suppress(OSError), open(path, "r+") as marker:
            marker.write("guarded")


def _fields(evidence: Evidence | None) -> dict[str, object]:
    if evidence is None:
        return {}
    fields, content = evidence._asdict(), evidence.content
    fields["content"] = content and content.kind
    if evidence.part is None:
        del fields["part"]
    if content and content.bit:
        fields["bit"] = content.bit._asdict()
    if content and content.same_as is not None:
        fields["same_as"] = content.same_as
    return fields


def _in_words(content: Content | None) -> str:
    if content is None:
        return ""
    if (bit := content.bit) is not None:
        return f"; bit {bit.bit} of byte {bit.byte} has flipped"
    words = {"zeros": "; it holds zeros", "another_slot": f"; it holds the bytes of slot {content.same_as}"}
    return words.get(content.kind, "")


class Events:
    """Token ids are users' text, so no event has any. Request ids are logged with repr."""

    def __init__(
        self,
        engine: str,
        path: str | None,
        *,
        version: str | None = None,
        model: str | None = None,
        speaks: bool = True,
        logs_damage: bool = True,
    ) -> None:
        """Where every rank has a scheduler, only one `speaks`. `logs_damage` is off where a handler does that."""
        self._engine, self._speaks, self._logs_damage = engine, speaks, speaks and logs_damage
        # Not the process id, which is the same after each restart of a container.
        self._server = {"run": secrets.token_hex(4), "host": socket.gethostname(), "engine": engine}
        self._about = {"engine_version": version, "model": model, "mode": None}
        self.tally = Tally()
        try:
            self._lines = LineWriter(path) if speaks and path is not None else None
        except OSError as error:
            raise OSError(f"KVCANARY_LOG: cannot append to {path!r}: {error.strerror}") from error
        self._damage_log = RateLimitedLog(rest="corrupt KV cache: %d more pages were not logged")
        self._logits_log = RateLimitedLog(
            "NaN or Inf in the logits: %s", "NaN or Inf in the logits: %d more requests were not logged"
        )
        self._request_log = RateLimitedLog("%s", "%d more healed or failed requests were not logged")
        self._write_log = RateLimitedLog("KVCANARY_LOG: %s", "KVCANARY_LOG: %d more lines were lost")
        self._told: OrderedDict[object, int] = OrderedDict()
        """The step in which each violation was first found."""
        self._most_at_once = 0

    def started(
        self,
        mode: str,
        layers: Iterable[int],
        unguarded: Sequence[str],
        nbytes: int,
        ranks: int,
        *,
        state_layers: Sequence[int] = (),
        sealed: int = 0,
    ) -> None:
        layers = sorted(layers)
        parts = [f"the KV cache of layers {spans(layers)}"]
        more: dict[str, object] = {}
        if state_layers:
            parts.append(f"the recurrent state of layers {spans(state_layers)}")
            more["state_layers"] = state_layers
        if sealed:
            parts.append(f"{sealed} weights and scales")
            more["sealed"] = sealed
        self._about["mode"] = mode
        self.tally.started(mode, [*layers, *state_layers])
        _tell_launcher()
        self._log(
            logging.INFO,
            "guarding %s in mode %s: %s, with %.1f MiB%s. Not guarded: %s",
            self._engine,
            mode,
            " and ".join(parts),
            nbytes / 2**20,
            f" on each of {ranks} ranks" if ranks > 1 else "",
            "; ".join(unguarded) or "no part of the cache",
        )
        self._write("started", layers=layers, unguarded=unguarded, bytes=nbytes, ranks=ranks, **more)

    def damage(
        self,
        violations: Sequence[tuple[int, Block | None, EngineViolation]],
        evidence: Mapping[tuple[int, Block | None], Evidence],
    ) -> None:
        """One event for each page. Damage that stays in the cache is found at every step, and told once."""
        # Many ranks report more at once than a fixed number, and all would be news again at every step.
        self._most_at_once = max(self._most_at_once, len(violations))
        pages: dict[tuple[int, Block | None, str | None], list[EngineViolation]] = {}
        for rank, block, violation in violations:
            if self._is_news(rank, block, violation):
                pages.setdefault((rank, block, None if block else violation.request_id), []).append(violation)
        for (rank, block, _), found in pages.items():
            first = found[0]
            reasons = reason_names(functools.reduce(operator.or_, {each.reasons for each in found}))
            layers = sorted({layer for each in found for layer in each.layers})
            dates = [each.last_good_step for each in found if each.last_good_step is not None]
            who = "no request" if first.request_id is None else f"request {first.request_id!r}"
            where = f"{who}, position {first.position}, slot {first.slot}"
            more = f" (and {len(found) - 1} more in block {block.id})" if block and len(found) > 1 else ""
            seen = evidence.get((rank, block))
            content = seen.content if seen else None
            self.tally.damage(reasons, layers if any(each.sources for each in found) else (), content)
            if self._logs_damage and seen and seen.part == "logits":
                self._logits_log([f"rank {rank}, {who}, position {first.position}"], False)
            elif self._logs_damage:
                part = "the recurrent state of " if seen and seen.part else ""
                line = f"{'+'.join(reasons)} in {part}layers {spans(layers)}: rank {rank}, {where}{more}"
                self._damage_log([line + _in_words(content)], False)
            self._write(
                "damage",
                rank=rank,
                step=first.step,
                request_id=first.request_id,
                position=first.position,
                page=block and block.id,
                slots=sorted({each.slot for each in found if each.slot is not None}),
                reasons=reasons,
                layers=layers,
                sources=sorted({source for each in found for source in each.sources}),
                last_good_step=min(dates, default=None),
                **_fields(seen),
            )

    def weights_damaged(self, bad: BadWeights, step: int) -> None:
        self.tally.weights_damaged(len(bad.sources))
        self._log(
            logging.ERROR,
            "corrupt weights: on rank %d, %r%s changed outside an update. Restart the server",
            bad.rank,
            bad.sources[0],
            f" and {len(bad.sources) - 1} more" if len(bad.sources) > 1 else "",
        )
        self._write("weights_damaged", step=step, **bad._asdict())

    def healed(self, request_id: str, damage: Damage) -> None:
        self._log_request(f"healing request {request_id!r}: recomputing it from position {damage.position}")
        self._write("healed", request_id=request_id, **damage._asdict())

    def failed(self, request_id: str, damage: Damage, cause: str) -> None:
        self._log_request(f"failing request {request_id!r}, damaged from position {damage.position}: {cause}")
        self._write("failed", request_id=request_id, **damage._asdict(), cause=cause)

    def worn_out(self, block: Block, *, retired: bool) -> None:
        action = "It is out of use until a restart" if retired else "It cannot be taken out of use"
        self._log(
            logging.ERROR,
            "block %d keeps going bad, which is likely a fault of the hardware. %s",
            block.id,
            action,
        )
        self.tally.worn_out()
        self._write("worn_out", page=block.id, retired=retired)

    def kept_outside(self, keeper: str) -> None:
        self._log_request(
            f"{keeper} cannot drop its cache: damaged prefixes are banned here, but not for other engines"
        )
        self._write("kept_outside", keeper=keeper)

    def switched_off(self, cause: str) -> None:
        self._log(
            logging.ERROR, "the guard has switched itself off, and this server is now UNGUARDED: %s", cause
        )
        self._write("switched_off", cause=cause)

    def stopped(self, stats: EngineStats) -> None:
        for log in (self._damage_log, self._logits_log, self._request_log, self._write_log):
            log([], True)
        self._log(
            logging.INFO,
            "checked %d slots in %d steps: %d violations, %d requests healed, %d failed",
            stats.slots_checked,
            stats.steps,
            stats.violations_found,
            stats.requests_healed,
            stats.requests_failed,
        )

    def _log(self, level: int, line: str, *values: object) -> None:
        if self._speaks:
            logger.log(level, line, *values)

    def _log_request(self, line: str) -> None:
        if self._speaks:
            self._request_log([line], False)

    def _is_news(self, rank: int, block: Block | None, violation: EngineViolation) -> bool:
        key = (rank, block, violation.key, violation.found, violation.request_id)
        told = self._told.pop(key, None)
        # A stuck bit spoils a recomputed slot in the same way. It was seen intact in between.
        if is_news := told is None or (violation.last_good_step or 0) > told:
            told = violation.step
        self._told[key] = told or 0
        if len(self._told) > _REMEMBERED + self._most_at_once:
            self._told.popitem(last=False)
        return is_news

    def _write(self, event: str, **fields: Any) -> None:
        if self._lines is None:
            return
        head = {"format_version": _FORMAT_VERSION, "time": time.time(), "event": event}
        try:
            self._lines.write(head | self._server | self._about | fields)
        except OSError as error:  # a full disk is no reason to stop healing
            self._write_log([f"a line was lost: {error}"], False)
