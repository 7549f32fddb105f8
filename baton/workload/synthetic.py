"""Seeded workloads for when there is no trace."""

import math
import random
from dataclasses import dataclass

from baton.workload.rows import HASH_BLOCK_TOKENS, TraceRow

_RATE_PER_S = 16.0  # at which four H100s with an 8B model run out of KV
_PROMPT_TEMPLATES = 8


@dataclass(frozen=True)
class _Kind:
    """Lengths are log-normal around their medians."""

    share: float
    template: TraceRow
    shared_blocks: int  # a system prompt or a repository, which others send too
    in_a_burst: bool = False


def _template(tenant: str, priority: int, tokens: tuple[int, int], ms: tuple[int, int]) -> TraceRow:
    return TraceRow(0, *tokens, (), 2048, False, priority, tenant, *ms)


_KINDS = (
    _Kind(0.65, _template("chat", 0, (900, 120), (500, 40)), shared_blocks=1),
    _Kind(0.15, _template("agents", 10, (4000, 60), (2000, 60)), shared_blocks=5),
    _Kind(0.20, _template("batch", 20, (10_000, 900), (60_000, 200)), 0, in_a_burst=True),
)


def mixed_workload(requests: int, seed: int, higher_priority_first: bool = False) -> list[TraceRow]:
    """Steady chat and agents, and a batch job that lands on top of them."""
    rng = random.Random(seed)
    kinds = rng.choices(_KINDS, [kind.share for kind in _KINDS], k=requests)
    rows = sorted(_draw(kind, requests / _RATE_PER_S, rng) for kind in kinds)
    sign = -1 if higher_priority_first else 1
    return [
        row._replace(arrival_s=row.arrival_s - rows[0].arrival_s, priority=sign * row.priority)
        for row in rows
    ]


def uniform_workload(requests: int, input_tokens: int, output_tokens: int) -> list[TraceRow]:
    return [TraceRow(0.0, input_tokens, output_tokens)] * requests


def poisson_arrivals(rows: list[TraceRow], seed: int) -> list[TraceRow]:
    """The same requests at random times, about one a second."""
    rng = random.Random(seed)
    times_s = sorted(rng.uniform(0, len(rows)) for _ in rows)
    return [r._replace(arrival_s=at_s - times_s[0]) for r, at_s in zip(rows, times_s, strict=True)]


def _draw(kind: _Kind, span_s: float, rng: random.Random) -> TraceRow:
    def around(median: int, most: int) -> int:
        return min(most, math.ceil(rng.lognormvariate(math.log(median), 0.5)))

    row = kind.template
    at = rng.uniform(0.1, 0.15) if kind.in_a_burst else rng.random()
    input_length = around(row.input_length, 4 * row.input_length)
    first_id = (row.priority * _PROMPT_TEMPLATES + rng.randrange(_PROMPT_TEMPLATES)) * 100
    blocks = min(kind.shared_blocks, input_length // HASH_BLOCK_TOKENS)
    return row._replace(
        arrival_s=at * span_s,
        input_length=input_length,
        output_length=around(row.output_length, row.max_tokens or 1),
        hash_ids=tuple(range(first_id, first_id + blocks)),
    )
