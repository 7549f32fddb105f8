"""What each worker did over time, in a fixed number of columns however long the run."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.workload.report.svg import Axis, legend, path, picture, text
from baton.workload.results import Result
from baton.workload.rows import PreemptionMark, StepMark
from baton.workload.tables import count, figure

_COLUMNS = 240
_MAX_WORKERS = 16
_WIDTH, _HEIGHT = 1040, 132
_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 996, 16, 84
_STRIP_BOTTOM, _STRIP_HEIGHT = 110, 22
_EDGES_X = np.linspace(_LEFT, _RIGHT, _COLUMNS + 1)

_Floats = NDArray[np.float64]


class _Columns(NamedTuple):
    """Means over each column's time."""

    sequences: _Floats
    prefill_per_s: _Floats
    kv_share: _Floats


def timelines(result: Result) -> str:
    run = result.run
    steps = run.steps
    names = list(steps)[:: -(-len(steps) // _MAX_WORKERS)]
    end_s = max([1e-3, *(marks[-1].end_s for marks in steps.values() if marks)])
    columns = {name: _columns(steps[name], end_s) for name in names}
    most_sequences = max(1.0, *(each.sequences.max() for each in columns.values()))
    most_prefill = max(each.prefill_per_s.max() for each in columns.values())
    entries = [("decoding sequences" if result.simulated else "sequences", "c0")]
    if most_prefill:
        entries.append((f"prefill, up to {figure(most_prefill)} tokens a second", "c1"))
    parts = [legend([*entries, ("KV in use", "c2"), ("preemptions", "bad")]), '<div class="wide">']
    for name in names:
        marks = [mark for mark in run.preemptions if mark.worker == name]
        shapes = _frame(end_s, most_sequences) + _loads(columns[name], most_sequences, most_prefill)
        parts.append(f"<h3>{escape(name)}<span>{escape(_tally(marks))}</span></h3>")
        parts.append(picture(name, _WIDTH, _HEIGHT, shapes + _markers(marks, end_s)))
    parts.append("</div>")
    if len(names) < len(steps):
        parts.append(f"<p>These are {len(names)} of the {len(steps):,} workers.</p>")
    return "".join(parts)


def _columns(marks: Sequence[StepMark], end_s: float) -> _Columns:
    if not marks:
        return _Columns(*np.zeros((3, _COLUMNS)))
    starts, ends, decodes, chunk_tokens, kv_share = np.array(marks, dtype=np.float64).T
    times = np.column_stack([starts, ends]).ravel()
    edges = np.linspace(0, end_s, _COLUMNS + 1)

    def per_second(amounts: _Floats) -> _Floats:
        """Spreads each step's amount evenly over its time."""
        sums = amounts.cumsum()
        so_far = np.interp(edges, times, np.column_stack([sums - amounts, sums]).ravel())
        rates: _Floats = np.diff(so_far) * _COLUMNS / end_s
        return rates

    durations = ends - starts
    return _Columns(*map(per_second, (decodes * durations, chunk_tokens, kv_share * durations)))


def _frame(end_s: float, most_sequences: float) -> list[str]:
    axis = Axis(0, end_s, suffix=" s")
    shapes = [path([(_LEFT, y), (_RIGHT, y)], "grid") for y in (_TOP, _BOTTOM, _STRIP_BOTTOM)]
    for tick in axis.ticks(12):
        x = _LEFT + axis.share(tick) * (_RIGHT - _LEFT)
        shapes += [path([(x, _TOP), (x, _STRIP_BOTTOM)], "grid")]
        shapes += [text(x, _STRIP_BOTTOM + 15, axis.label(tick))]
    for y, sequences, kv in ((_TOP, most_sequences, "100%"), (_BOTTOM, 0, "0%")):
        shapes += [text(_LEFT - 6, y + 4, f"{sequences:,.0f}", "end")]
        shapes += [text(_RIGHT + 6, y + 4, kv, "start")]
    return shapes


def _loads(columns: _Columns, most_sequences: float, most_prefill: float) -> list[str]:
    def outline(shares: _Floats, bottom: float, height: float) -> list[tuple[float, float]]:
        middles = (_EDGES_X[1:] + _EDGES_X[:-1]) / 2
        return list(zip(middles.tolist(), (bottom - shares * height).tolist(), strict=True))

    def area(shares: _Floats, bottom: float, height: float, classes: str) -> str:
        return path([(_LEFT, bottom), *outline(shares, bottom, height), (_RIGHT, bottom)], classes)

    height = _BOTTOM - _TOP
    return [
        area(columns.sequences / most_sequences, _BOTTOM, height, "area c0"),
        area(columns.prefill_per_s / (most_prefill or 1), _STRIP_BOTTOM, _STRIP_HEIGHT, "fill c1"),
        path(outline(columns.kv_share, _BOTTOM, height), "curve thin c2"),
    ]


def _markers(marks: Sequence[PreemptionMark], end_s: float) -> list[str]:
    by_column = defaultdict(list)
    for mark in marks:
        by_column[min(int(mark.at_s / end_s * _COLUMNS), _COLUMNS - 1)].append(mark)
    markers = []
    for column, (first, *others) in sorted(by_column.items()):
        tooltip = f"{figure(first.at_s)} s: {_tally([first, *others])}"
        tooltip += f". {first.victim} yielded to {first.winner}" if first.winner else ""
        markers.append(
            f'<path class="fill bad" d="M{_EDGES_X[column] - 1.5:.1f},3h7l-3.5,11z">'
            f"<title>{escape(tooltip)}</title></path>"
        )
    return markers


def _tally(marks: Sequence[PreemptionMark]) -> str:
    modes = Counter(str(mark.mode) for mark in marks if mark.mode)
    ways = ", ".join(f"{number:,} by {mode}" for mode, number in modes.most_common())
    return count(len(marks), "preemption") + (f" ({ways})" if ways else "")
