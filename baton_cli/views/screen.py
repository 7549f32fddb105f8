"""One frame of `baton top`."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.text import Text

from baton.durations import in_words
from baton.v1 import insight_pb2 as pb
from baton.v1 import scheduler_pb2
from baton_cli.views.cache import TIER_HEADERS, tier_rows
from baton_cli.views.output import headline, no_workers, role_of, table

_BAR_CELLS = 10
_FULL_SHARE = 0.9
_GOOD_ATTAINMENT = 0.99
_LEAST_ROWS = 3
_LINES_BESIDE_ROWS = 16  # of one model
_OVERVIEW = ("cell", "model", "workers", "running", "waiting", "longest wait", "tokens/s")

Row = tuple[object, ...]


class Snapshot(NamedTuple):
    cluster: scheduler_pb2.GetClusterResponse
    activity: pb.GetActivityResponse

    def models(self) -> list[tuple[scheduler_pb2.ModelState, pb.ModelActivity]]:
        known = {model.name: model for model in self.activity.models}
        return [(each, known.get(each.name, pb.ModelActivity())) for each in self.cluster.models]


def frame(cells: Mapping[str, Snapshot], height: int) -> Group:
    """Several cells get a row each on top, since the screen may end before their details do."""
    overview = [_overview(cell, *model) for cell, each in cells.items() for model in each.models()]
    parts: list[RenderableType] = []
    if len(cells) > 1:
        parts.append(table(_OVERVIEW, overview))
        height -= 1 + 2 * len(overview)
    rows = height // max(1, len(overview)) - _LINES_BESIDE_ROWS
    for cell, snapshot in cells.items():
        if len(cells) > 1:
            parts.append(Text())
        if not snapshot.cluster.models:
            parts.append(no_workers(cell))
        for state, activity in snapshot.models():
            parts.append(headline(state, cell))
            parts += _model(state, activity, snapshot.activity.window_s, rows)
    return Group(*parts)


def _overview(cell: str, state: scheduler_pb2.ModelState, activity: pb.ModelActivity) -> Row:
    waits_ms = [queue.oldest_ms for queue in activity.queues if queue.waiting]
    return (
        cell,
        state.name,
        len(state.workers) if state.ready else Text("not ready", "red"),
        f"{state.running:,}",
        f"{state.waiting:,}",
        in_words(max(waits_ms)) if waits_ms else "-",
        f"{activity.output_tokens_per_s:,.0f}",
    )


def _model(
    state: scheduler_pb2.ModelState, activity: pb.ModelActivity, window_s: float, rows: int
) -> Iterator[RenderableType]:
    yield Text(
        f"last {window_s:g} s: {activity.requests_per_s:,.1f} requests/s, "
        f"{activity.prompt_tokens_per_s:,.0f} prompt tokens/s, "
        f"{activity.output_tokens_per_s:,.0f} output tokens/s"
    )
    steps = {worker.name: worker for worker in activity.workers}
    sections: dict[tuple[str, ...], list[Row]] = {
        ("priority", "tenant", "waiting", "running", "longest wait"): [
            _queue(queue) for queue in activity.queues
        ],
        ("worker", "role", "health", "KV", "slots", "step", "decodes", "chunk"): [
            _worker(each, steps.get(each.name, pb.WorkerActivity())) for each in state.workers
        ],
        TIER_HEADERS: [*tier_rows(state.workers, activity.recent_cache)] if state.workers else [],
        ("priority", "latency", "count", "median", "p99", "target", "met"): [
            _latency(each.priority, name, latency)
            for each in activity.priorities
            for name, latency in (("TTFT", each.ttft), ("TPOT", each.tpot))
            if latency.count
        ],
        ("preempted", "victim", "mode", "for", "on"): [
            _preemption(each) for each in activity.preemptions
        ],
    }
    most = _fair_share([len(each) for each in sections.values()], rows)
    for headers, all_rows in sections.items():
        if all_rows:
            yield Text()
            yield table(headers, all_rows[:most])
            if len(all_rows) > most:
                yield Text(f"  and {len(all_rows) - most} more", "dim")


def _fair_share(lengths: Sequence[int], rows: int) -> int:
    """The most rows that each table may have, for all of them to fit."""
    fitting = (n for n in range(max(lengths), 0, -1) if sum(min(n, k) for k in lengths) <= rows)
    return max(_LEAST_ROWS, next(fitting, 0))


def _queue(queue: pb.QueueActivity) -> Row:
    age = in_words(queue.oldest_ms) if queue.waiting else "-"
    return queue.priority, queue.tenant or "-", f"{queue.waiting:,}", f"{queue.running:,}", age


def _worker(state: scheduler_pb2.WorkerState, steps: pb.WorkerActivity) -> Row:
    share = min(1.0, state.kv_blocks_used / max(1, state.kv_blocks))
    bar = "|" * round(share * _BAR_CELLS)
    batch = (in_words(steps.step_ms), f"{steps.decodes:.1f}", f"{steps.chunk_tokens:,.0f}")
    return (
        state.name,
        role_of(state),
        state.health if state.health == "healthy" else Text(state.health, "red"),
        Text(f"{bar:.<{_BAR_CELLS}} {share:4.0%}", "red" if share >= _FULL_SHARE else "green"),
        f"{state.sequences}/{state.max_sequences}",
        *(batch if steps.step_ms else "---"),
    )


def _latency(priority: int, name: str, latency: pb.Latency) -> Row:
    row = (priority, name, latency.count, in_words(latency.p50_ms), in_words(latency.p99_ms))
    if not latency.HasField("attainment"):
        return (*row, "-", "-")
    style = "green" if latency.attainment >= _GOOD_ATTAINMENT else "red"
    return (*row, in_words(latency.target_ms), Text(f"{latency.attainment:.1%}", style))


def _preemption(each: pb.PreemptionActivity) -> Row:
    return (
        f"{datetime.fromtimestamp(each.at_unix_s):%H:%M:%S}",
        f"{each.victim} ({each.victim_priority})",
        each.mode,
        f"{each.winner} ({each.winner_priority})",
        each.worker,
    )
