"""The charts of attainment against rate, and of latency by class."""

from collections.abc import Callable, Sequence

import numpy as np

from baton.workload.report.svg import COLOURS, XY, Axis, Guide, Line, chart, legend
from baton.workload.results import Result
from baton.workload.summary import (
    ClassSummary,
    Summary,
    counted,
    group_by_class,
    known,
    tpot_ms,
    ttft_ms,
)

_SHARES = np.unique(np.concatenate([np.linspace(0, 100, 101), np.linspace(98, 100, 21)]))
_DRAWN_MS = (1e-3, 1e9)  # a target beyond these would leave no room for the latencies

Figures = Summary | ClassSummary
Series = tuple[str, Sequence[tuple[float, Figures]]]  # a name, and its figures at each rate


def rate_charts(result: Result) -> str:
    """A line for each class or, when policies are compared, for each policy."""
    series = _series(result)
    rates = [rate for _, points in series for rate, _ in points]
    title = "agents" if result.agents else "requests a second"
    x = Axis.around(rates, title, log=max(rates) > 30 * min(rates))
    shown = Guide("ink", x=result.agents or result.summary.rate_per_s)

    def lines(value: Callable[[Figures], float | None]) -> list[Line]:
        return [
            Line(name, colour, [(rate, y) for rate, f in points if (y := value(f)) is not None])
            for (name, points), colour in zip(series, COLOURS, strict=False)
        ]

    def latency(title: str, drawn: list[Line]) -> str:
        y = Axis.around([y for line in drawn for _, y in line.points], "", log=True)
        return chart(title, x, y, drawn, [shown], dots=True)

    met = lines(lambda f: None if f.attainment is None else 100 * f.attainment)
    ttft = latency("p90 TTFT, ms", lines(lambda f: f.ttft_ms.p90 if f.ttft_ms else None))
    if result.summary.attainment is None:
        tpot = latency("p90 TPOT, ms", lines(lambda f: f.tpot_ms.p90 if f.tpot_ms else None))
        return _side_by_side(met, [ttft, tpot])
    title = "Targets met" + (", worst class" if len(result.policies) > 1 else "")
    guides = [shown, Guide("ink", y=100 * result.required_attainment)]
    lowest = min([80.0, 100 * result.required_attainment, *(y for m in met for _, y in m.points)])
    y = Axis(lowest // 20 * 20, 100, suffix="%")
    return _side_by_side(met, [chart(title, x, y, met, guides, dots=True), ttft])


def latency_charts(result: Result) -> str:
    groups = group_by_class(*counted(result.rows, result.run), result.by_tenant)
    shown = _largest(result.summary.classes)
    charts, lines = [], []
    for title, measure, targets in (
        ("Time to first token (TTFT)", ttft_ms, [group.ttft_slo_ms for group in shown]),
        ("Mean time a later token (TPOT)", tpot_ms, [group.tpot_slo_ms for group in shown]),
    ):
        values = [known(measure(r) for _, r in groups[c.priority, c.tenant]) for c in shown]
        lines = [
            Line(group.name, colour, _distribution(each))
            for group, colour, each in zip(shown, COLOURS, values, strict=False)
        ]
        guides = [
            Guide(colour, x=ms)
            for colour, ms in zip(COLOURS, targets, strict=False)
            if ms and _DRAWN_MS[0] <= ms <= _DRAWN_MS[1]
        ]
        extent = [x for line in lines for x, _ in line.points] + known(g.x for g in guides)
        x = Axis.around(extent, "milliseconds", log=True)
        charts.append(chart(title, x, Axis(0, 100, suffix="%"), lines, guides))
    return _side_by_side(lines, charts)


def _series(result: Result) -> list[Series]:
    curves = [
        [(agents or rate, summary) for rate, summary, agents in each.curve]
        for each in result.policies
    ]
    if len(curves) > 1:
        return [(each.policy, curve) for each, curve in zip(result.policies, curves, strict=True)]
    return [
        (group.name, [(x, c) for x, s in curves[0] for c in s.classes if _same_class(c, group)])
        for group in _largest(result.summary.classes)
    ]


def _same_class(one: ClassSummary, other: ClassSummary) -> bool:
    return (one.priority, one.tenant) == (other.priority, other.tenant)


def _largest(classes: list[ClassSummary]) -> list[ClassSummary]:
    """As many as there are colours, in their own order."""
    places = sorted(range(len(classes)), key=lambda place: -classes[place].requests)
    return [classes[place] for place in sorted(places[: len(COLOURS)])]


def _distribution(values: list[float]) -> list[XY]:
    if not values:
        return []
    return list(zip(np.percentile(values, _SHARES).tolist(), _SHARES.tolist(), strict=True))


def _side_by_side(lines: Sequence[Line], charts: Sequence[str]) -> str:
    names = legend((line.name, line.colour) for line in lines)
    return f'{names}<div class="charts">{"".join(charts)}</div>'
