"""Sends one scenario to a server and replays what it generated."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ._batching import batches, concurrently
from ._errors import ServerError
from ._options import Options
from ._prefixes import Prefixes
from ._rules import Reuse, Rule
from ._scenarios import COLD, PREFILL_HIT, Sample, Scenario, visits_of
from ._server import Generation, Ids, Server
from ._turn import Turn


@dataclass(eq=False)
class _Conversation:
    index: int
    visit: int
    sample: Sample
    seen: int
    """Leading tokens of its first input that the server has computed before."""
    turns: list[Turn] = field(default_factory=list)

    @property
    def tokens(self) -> Ids:
        return self.turns[-1].input_ids + self.turns[-1].output_ids if self.turns else ()

    @property
    def next_input(self) -> Ids:
        parts = (self.sample.input_ids, *self.sample.suffixes)
        return self.tokens + tuple(parts[len(self.turns)])

    @property
    def finished(self) -> bool:
        return len(self.turns) > len(self.sample.suffixes)


class ScenarioRun:
    def __init__(self, server: Server, scenario: Scenario, options: Options, rule: Rule) -> None:
        self.scenario = scenario
        self._server, self._options, self._rule = server, options, rule
        self._visits = [
            [self._conversation(index, visit=int(number == 2)) for index in order]
            for number, order in enumerate(visits_of(scenario, options.interleave))
        ]
        self._conversations = [conversation for visit in self._visits for conversation in visit]
        seeded = scenario.samples if scenario.kind == PREFILL_HIT else ()
        self._seeds = list(dict.fromkeys(sample.prefix for sample in seeded if sample.prefix))
        self._known = Prefixes(self._seeds)
        self._stored = sum(len(seed) + server.page_size for seed in self._seeds)
        self._drafted = False
        self._batches_sent = 0
        self._may_have_evicted = False
        # A step is a seed, a turn or a conversation's replay.
        self.steps = len(self._seeds) + sum(len(c.sample.suffixes) + 2 for c in self._conversations)

    def turns(self) -> list[Turn]:
        ordered = sorted(self._conversations, key=lambda c: (c.index, c.visit))
        return [turn for conversation in ordered for turn in conversation.turns]

    def notes(self) -> Iterator[str]:
        name, turns = self.scenario.name, self.turns()
        if self._may_have_evicted:
            yield f"{name} may not fit in the server's cache, so low cached counts were accepted"
        if self._drafted:
            yield f"{name}: drafted tokens have no logprob, so each turn was compared only up to its first"
        if retried := sum(turn.expected_cached is None for turn in turns):
            yield f"{name}: the cached counts of {retried} retried requests were not judged"

    def perform(self) -> Iterator[int]:
        """Yields the steps done since the last yield."""
        yield 0
        self._server._flush()
        for seeds in batches(self._seeds, self._options.batch_size):
            self._wait()
            concurrently(self._server._seed, seeds)
            yield len(seeds)
        for visit in self._visits:
            while waiting := [conversation for conversation in visit if not conversation.finished]:
                for batch in self._turn_batches(waiting):
                    self._generate(batch)
                    yield len(batch)
        for batch in batches(self._conversations, self._options.replay_batch_size):
            self._server._flush()
            concurrently(self._replay, batch)
            yield len(batch)

    def _conversation(self, index: int, visit: int) -> _Conversation:
        sample = self.scenario.samples[index]
        seeded = sample.prefix_len if self.scenario.kind == PREFILL_HIT else 0
        return _Conversation(index, visit, sample, seen=len(sample.input_ids) if visit else seeded)

    def _turn_batches(self, waiting: list[_Conversation]) -> list[list[_Conversation]]:
        if self.scenario.kind != COLD:
            return batches(waiting, self._options.batch_size)
        # Requests that begin with the same page would hit each other, so they go in different batches.
        alike: dict[Ids, int] = {}
        waves: dict[int, list[_Conversation]] = {}
        for conversation in waiting:
            start = conversation.next_input[: self._server.page_size]
            alike[start] = alike.get(start, 0) + 1
            waves.setdefault(alike[start], []).append(conversation)
        return [batch for wave in waves.values() for batch in batches(wave, self._options.batch_size)]

    def _wait(self) -> None:
        if self._batches_sent:
            time.sleep(self._options.batch_delay)
        self._batches_sent += 1

    def _generate(self, batch: list[_Conversation]) -> None:
        options, is_cold = self._options, self.scenario.kind == COLD
        if is_cold and self._batches_sent:
            self._server._flush()
        self._wait()

        def send(conversation: _Conversation) -> Generation:
            cold = is_cold or not (conversation.turns or conversation.seen)
            ids = conversation.next_input
            with self._naming(f"sample {conversation.index}, {len(ids)} input tokens"):
                return self._server._generate(ids, options.max_new_tokens, options.temperature, cold=cold)

        if options.batched:
            with self._naming(f"a batch of {len(batch)} samples"):
                inputs = [conversation.next_input for conversation in batch]
                results = self._server._generate_batch(inputs, options.max_new_tokens, options.temperature)
        else:
            results = concurrently(send, batch)
        generations = dict(zip(batch, results, strict=True))
        if not is_cold:
            # The batch's own requests count as known: any of them may have reached the cache first.
            for conversation, generation in generations.items():
                self._remember(conversation.tokens, conversation.next_input + generation.output_ids)
        for conversation, generation in generations.items():
            expected = (0, 0) if is_cold else self._expect(conversation, generation)
            conversation.turns.append(self._turn(conversation, generation, expected))
            self._drafted |= generation.drafted

    @contextlib.contextmanager
    def _naming(self, request: str) -> Iterator[None]:
        try:
            yield
        except ServerError as error:
            raise type(error)(f"{error} ({self.scenario.name}, {request})", error.status) from None

    def _remember(self, before: Ids, after: Ids) -> None:
        """A conversation has grown."""
        self._known.replace(before, after)
        self._stored += len(after) - len(before) + (0 if before else self._server.page_size)
        if self._server._capacity is not None and self._stored > self._server._capacity:
            self._may_have_evicted = True

    def _expect(self, conversation: _Conversation, generation: Generation) -> tuple[int, int]:
        sent = len(conversation.next_input)
        shared = self._known.shared_length(conversation.next_input + generation.output_ids)
        history, output = conversation.seen, 0
        if conversation.turns:
            history, output = len(conversation.turns[-1].input_ids), len(conversation.turns[-1].output_ids)
        least, most = self._rule(Reuse(sent=sent, history=history, output=output, shared=min(shared, sent)))
        return 0 if self._may_have_evicted else least, most

    def _turn(self, conversation: _Conversation, generation: Generation, expected: tuple[int, int]) -> Turn:
        asked, tokens = self._options.max_new_tokens, len(generation.output_ids)
        aligned = len(generation.logprobs) == tokens or generation.drafted
        problem = None
        if tokens != asked:
            problem = f"the server returned {tokens} tokens instead of {asked}"
        elif not aligned:
            problem = f"the server did not return one logprob for each of its {tokens} output tokens"
        return Turn(
            scenario=self.scenario.name,
            sample=conversation.index,
            turn=len(conversation.turns),
            visit=conversation.visit,
            input_ids=conversation.next_input,
            output_ids=generation.output_ids,
            logprobs=generation.logprobs if aligned else (),
            replay_logprobs={},
            cached_tokens=generation.cached_tokens,
            expected_cached=None if generation.retried else expected,
            problem=problem,
        )

    def _replay(self, conversation: _Conversation) -> None:
        """One prefill of the whole conversation scores the output of every turn."""
        limit = self._options.replay_tokens if self._server._replays_by_token else None
        wanted = [
            {len(turn.input_ids) + index: index for index in _spread(len(turn.logprobs), limit)}
            for turn in conversation.turns
        ]
        found = self._server._replay(conversation.tokens, [p for positions in wanted for p in positions])
        for number, (turn, positions) in enumerate(zip(conversation.turns, wanted, strict=True)):
            replayed = {index: found[position] for position, index in positions.items() if position in found}
            problem = turn.problem
            if len(replayed) < len(positions):
                problem = f"the replay returned logprobs for {len(replayed)} of {len(positions)} tokens"
            conversation.turns[number] = replace(turn, replay_logprobs=replayed, problem=problem)


def _spread(length: int, limit: int | None) -> list[int]:
    """At most `limit` evenly spaced indices, with the first and the last among them."""
    if limit is None or limit >= length:
        return list(range(length))
    return [length - 1] if limit == 1 else [step * (length - 1) // (limit - 1) for step in range(limit)]
