"""All that a command has to show, and its forms for other programs."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from baton.workload.rows import Run, TraceRow
from baton.workload.summary import Summary


class Point(NamedTuple):
    rate_per_s: float
    summary: Summary
    agents: int | None = None  # if their number is what varies along the curve


@dataclass(frozen=True)
class PolicyResult:
    """How one policy did. After a search, `summary` is of the run that the search settled on."""

    policy: str
    summary: Summary
    prefill: int
    decode: int
    curve: Sequence[Point] = ()
    goodput_per_s: float | None = None
    gpus: int | None = None
    finding: str = ""  # the search's result, as a sentence
    most_agents: int | None = None


@dataclass(frozen=True)
class Result:
    simulated: bool
    setup: dict[str, str]
    rows: Sequence[TraceRow]
    run: Run
    summary: Summary
    by_tenant: bool = False
    required_attainment: float = 0.9
    policies: Sequence[PolicyResult] = ()  # the first is the one that `run` belongs to
    warnings: list[str] = field(default_factory=list)
    skipped_rows: int = 0  # of the trace, for having no tokens
    closed_loop: bool = False
    agents: int | None = None  # that were generated


def as_json(result: Result) -> str:
    document = {
        "simulated": result.simulated,
        "setup": result.setup,
        **dataclasses.asdict(result.summary),
        "closed_loop": result.closed_loop,
        "agents": result.agents,
        "warm_up_s": result.run.warm_up_s,
        "skipped_rows": result.skipped_rows,
        "warnings": result.warnings,
    }
    if result.policies:
        document["goodput_per_s"] = result.policies[0].goodput_per_s
        document["gpus"] = result.policies[0].gpus
        document["most_agents"] = result.policies[0].most_agents
        document["policies"] = [_policy_json(each) for each in result.policies]
    return json.dumps(document, indent=2)


def record_lines(result: Result) -> Iterator[str]:
    for row, record in zip(result.rows, result.run.records, strict=True):
        line = dataclasses.asdict(record)
        if not record.detail:
            del line["detail"]
        if not result.simulated:  # a live cluster gives only their totals
            del line["host_tokens"], line["pulled_tokens"]
        if row.session_id:
            line |= {"session_id": row.session_id, "input_length": row.input_length}
        if record.arrival_s < result.run.warm_up_s:
            line["warm_up"] = True
        yield json.dumps(line) + "\n"


def _policy_json(policy: PolicyResult) -> dict[str, Any]:
    curve = [
        {"rate_per_s": rate, "agents": agents, "attainment": s.attainment, "overload": s.overload}
        for rate, s, agents in policy.curve
    ]
    return dataclasses.asdict(dataclasses.replace(policy, curve=())) | {"curve": curve}
