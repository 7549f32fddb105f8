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


def as_json(result: Result) -> str:
    document = {
        "simulated": result.simulated,
        "setup": result.setup,
        **dataclasses.asdict(result.summary),
        "skipped_rows": result.skipped_rows,
        "warnings": result.warnings,
    }
    if result.policies:
        document["goodput_per_s"] = result.policies[0].goodput_per_s
        document["gpus"] = result.policies[0].gpus
        document["policies"] = [_policy_json(each) for each in result.policies]
    return json.dumps(document, indent=2)


def record_lines(run: Run) -> Iterator[str]:
    for record in run.records:
        line = dataclasses.asdict(record)
        if not record.detail:
            del line["detail"]
        yield json.dumps(line) + "\n"


def _policy_json(policy: PolicyResult) -> dict[str, Any]:
    curve = [
        {"rate_per_s": rate, "attainment": s.attainment, "overload": s.overload}
        for rate, s in policy.curve
    ]
    return dataclasses.asdict(dataclasses.replace(policy, curve=())) | {"curve": curve}
