"""Seeded coding agents, for when there is no trace.

An agent runs one session after another. Each prompt is the last prompt, its answer, and something
new, such as a tool's output.
"""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from baton.config.settings import SettingError, Settings, option
from baton.workload.rows import HASH_BLOCK_TOKENS, TraceRow
from baton.workload.script import Turn, allowed_ms

FULL_CONTEXT_TOKENS = 131_072
MIN_CONTEXT_TOKENS = 256
MAX_AGENTS = 10_000
MAX_TURNS = 1_000_000
TTFT_SLO_MS, TPOT_SLO_MS = 5000.0, 50.0


class _LogNormal(NamedTuple):
    median: float
    sigma: float
    most: float

    def draw(self, rng: random.Random, scale: float) -> float:
        return scale * min(self.most, rng.lognormvariate(math.log(self.median), self.sigma))


# Tokens at the full context. They scale with it, so a session has about as many turns in any.
_SYSTEM_PROMPT = 8192
_FIRST_MESSAGE = _LogNormal(20_000, 0.9, 110_000)
_LATER_MESSAGE = _LogNormal(450, 1.4, 32_768)
_ANSWER = _LogNormal(280, 0.9, 4096)
_THINK = _LogNormal(1, 1.6, 20)  # times the median
_LAST_TURN_SHARE = 0.01
_TEMPLATE = TraceRow(0, 1, 1, ttft_slo_ms=TTFT_SLO_MS, tpot_slo_ms=TPOT_SLO_MS)


@dataclass(frozen=True, kw_only=True)
class AgentSettings(Settings):
    """Coding agents to make up."""

    agents: int | None = option(
        None, "Generate this many coding agents.", minimum=1, maximum=MAX_AGENTS
    )
    think_s: float = option(
        15.0, "Median time from an agent's answer to its next turn.", minimum=0.01, maximum=3600
    )
    agent_context_tokens: int | None = option(
        None,
        "The context that an agent's sizes scale with. By default 131,072, or the most that fits.",
        minimum=MIN_CONTEXT_TOKENS,
        maximum=2**24,
    )
    end_sessions: bool = option(False, "Agents say which turn is a session's last.")

    def context_within(self, most_tokens: int) -> int:
        """`most_tokens` is the longest request that the cluster takes."""
        tokens = self.agent_context_tokens or min(FULL_CONTEXT_TOKENS, most_tokens)
        if (needed := max(tokens, MIN_CONTEXT_TOKENS)) > most_tokens:
            advice = "; lower --agent-context-tokens" if self.agent_context_tokens else ""
            raise SettingError(
                f"the agents need a context of {needed:,} tokens, and the model's context and a "
                f"worker's KV allow {most_tokens:,}{advice}"
            )
        return tokens

    def most_agents(self, duration_s: float) -> int:
        return min(MAX_AGENTS, int(MAX_TURNS * self.think_s / duration_s))


@dataclass(frozen=True)
class Agents:
    """An agent depends only on the seed and on its number, and not on how many there are."""

    settings: AgentSettings
    context_tokens: int
    seed: int = 0
    start_within_s: float = 0.0
    template: TraceRow = _TEMPLATE  # for its targets, priority and `max_tokens`
    name: str = "agent"  # begins each session's id

    def callers(self, count: int) -> list[Iterator[Turn]]:
        """For a closed loop. They never run out of turns."""
        return [map(Turn, self._turns(agent)) for agent in range(count)]

    def rows(self, count: int, duration_s: float) -> list[TraceRow]:
        """For an open loop. A turn follows the one before by its targets and a think time."""
        rows: list[TraceRow] = []
        for agent in range(count):
            rows += itertools.takewhile(lambda row: row.arrival_s < duration_s, self._turns(agent))
        return sorted(rows, key=lambda row: row.arrival_s)

    @property
    def _scale(self) -> float:
        return self.context_tokens / FULL_CONTEXT_TOKENS

    @property
    def _max_tokens(self) -> int:
        return min(self.template.max_tokens or self.context_tokens, int(_ANSWER.most * self._scale))

    def _turns(self, agent: int) -> Iterator[TraceRow]:
        rng = random.Random(f"{self.seed}/{agent}")
        at_s = rng.uniform(0, self.start_within_s)
        for session in itertools.count():
            lengths = self._lengths(rng) if session else self._joined_in_its_middle(rng)
            for row in self._session(agent, session, lengths, rng):
                at_s += (row.think_ms or 0) / 1e3
                yield row._replace(arrival_s=at_s)
                at_s += allowed_ms(row) / 1e3

    def _session(
        self, agent: int, session: int, lengths: list[tuple[int, int]], rng: random.Random
    ) -> Iterator[TraceRow]:
        block_tokens = max(1, int(HASH_BLOCK_TOKENS * self._scale))
        shared = _SYSTEM_PROMPT // HASH_BLOCK_TOKENS
        # An id counts only after the ids before it, so one can stand for all of a session's own.
        own_id = (session + 1) * MAX_AGENTS + agent
        for turn, (prompt, answer) in enumerate(lengths):
            blocks = -(-(prompt + answer) // block_tokens)
            yield self.template._replace(
                input_length=prompt,
                output_length=answer,
                max_tokens=self._max_tokens,
                hash_ids=(0,) * shared + (own_id,) * (blocks - shared),
                hash_block_tokens=block_tokens,
                session_id=f"{self.name}-{agent}-{session}",
                ends_session=self.settings.end_sessions and turn == len(lengths) - 1,
                think_ms=_THINK.draw(rng, 1e3 * self.settings.think_s) if session or turn else None,
            )

    def _lengths(self, rng: random.Random) -> list[tuple[int, int]]:
        """Of each prompt and answer of a session, which ends when it outgrows the context."""
        scale, lengths = self._scale, []
        prompt = math.ceil(_SYSTEM_PROMPT * scale + _FIRST_MESSAGE.draw(rng, scale))
        while prompt + self._max_tokens <= self.context_tokens:
            answer = min(self._max_tokens, math.ceil(_ANSWER.draw(rng, scale)))
            lengths.append((prompt, answer))
            prompt += answer + math.ceil(_LATER_MESSAGE.draw(rng, scale))
            if rng.random() < _LAST_TURN_SHARE:
                break
        return lengths

    def _joined_in_its_middle(self, rng: random.Random) -> list[tuple[int, int]]:
        """So that a run begins near its steady state, in which long sessions are met more often."""
        sessions = [self._lengths(rng) for _ in range(8)]
        [lengths] = rng.choices(sessions, [len(each) for each in sessions])
        return lengths[rng.randrange(len(lengths)) :]
