"""What `baton explain` prints of a request."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from baton.cli.terminal import one_line
from baton.durations import in_words
from baton.v1 import insight_pb2 as pb
from baton_cli.views.output import in_cell

_STYLES = {"baton.queue": "yellow", "baton.preemption": "magenta"}
_NOTABLE_SHARE = 0.1  # of a request's time


def render(story: pb.Story, cell: str) -> Iterator[RenderableType]:
    summary = story.summary
    tenant = f", tenant {summary.tenant}" if summary.tenant else ""
    arrived = datetime.fromtimestamp(summary.arrival_unix_s).isoformat(" ", "milliseconds")
    has_session = summary.session_id not in ("", summary.request_id)
    session = f", session {summary.session_id}" if has_session else ""
    about = f"({summary.model or 'no model'}, priority {summary.priority}{tenant}{session})"
    yield Text.assemble(
        (one_line(summary.request_id) or "a request with no id", "bold"),
        f" {one_line(about)} arrived{in_cell(cell)} at {arrived}, trace {summary.trace_id}",
    )
    yield Text(_outcome(summary), "red" if summary.missed else "")
    lines = Table(box=None, padding=(0, 0, 0, 2), show_header=False)
    lines.add_column(justify="right", style="dim", no_wrap=True)
    lines.add_column(overflow="fold")
    for line in story.lines:
        notable = line.duration_ms >= _NOTABLE_SHARE * summary.duration_ms
        style = _STYLES.get(line.span, "") if notable else ""
        lines.add_row(in_words(line.start_ms), Text(one_line(line.text), style))
    yield lines


def session_summary(stories: Sequence[pb.Story]) -> Text:
    turns = [story.summary for story in stories]
    begun = [turn for turn in turns if turn.output_tokens]
    cached, prompts = sum(t.cached_tokens for t in begun), sum(t.prompt_tokens for t in begun)
    return Text(
        f"\nturns: {len(turns)}, of which {sum(turn.missed for turn in turns)} missed a target; "
        f"{cached:,} of {prompts:,} prompt tokens were cached",
        "bold",
    )


def _outcome(summary: pb.RequestSummary) -> str:
    took = in_words(summary.duration_ms)
    parts = [f"{summary.state}, {took} after it arrived" if summary.live else f"{took} in all"]
    if summary.HasField("ttft_ms"):
        first = f"first token after {in_words(summary.ttft_ms)}"
        parts.append(first + _against(summary.ttft_ms, summary.ttft_slo_ms))
    elif not summary.output_tokens:
        late = summary.ttft_slo_ms if summary.missed else 0
        parts.append("no first token" + _against(summary.duration_ms, late))
    if summary.HasField("tpot_ms"):
        later = f"then {in_words(summary.tpot_ms)} a token"
        parts.append(later + _against(summary.tpot_ms, summary.tpot_slo_ms))
    return "; ".join(parts)


def _against(ms: float, target_ms: float) -> str:
    verdict = "within" if ms <= target_ms else "missed"
    return f" ({verdict} its target of {in_words(target_ms)})" if target_ms else ""
