"""The demo's live table and its summary."""

from collections.abc import Iterator

from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from baton.cli.terminal import one_line
from baton.client import Answer
from baton_cli.demo.scenario import DemoRequest

_FIXED_COLUMNS = 60  # what the table takes beside the text


def table(requests: list[DemoRequest], width: int) -> Table:
    grid = Table("request", "priority", "state", "tokens", "", "answer", box=None)
    for column, column_width in zip(grid.columns, (12, 8, 11, 12, 4), strict=False):
        column.width, column.no_wrap = column_width, True
    for request in requests:
        color = "yellow" if request.preempted else "magenta" if request.priority == 0 else "cyan"
        total = request.tokens if request.answer else request.max_tokens
        tail = one_line(request.text)[-max(width - _FIXED_COLUMNS, 10) :]
        grid.add_row(
            Text(request.name, color),
            str(request.priority),
            Text(request.state, "bold yellow" if request.preempted else ""),
            ProgressBar(total, request.tokens, complete_style=color, finished_style="green"),
            str(request.tokens),
            Text(tail, "dim" if request.preempted else "", no_wrap=True, overflow="crop"),
        )
    return grid


def summary(
    requests: list[DemoRequest], victims: list[tuple[DemoRequest, Answer]]
) -> Iterator[str]:
    urgent = next(request for request in requests if request.priority == 0)
    yield f"Urgent answer: {one_line(urgent.text)}"
    yield (
        f"With every slot taken, it began after {urgent.first_token_s * 1000:.0f} ms "
        f"and was complete after {urgent.total_s * 1000:.0f} ms."
    )
    for request, alone in victims:
        verdict = "equal" if is_unchanged(request, alone) else "DIFFER from"
        name, tokens = request.name, request.tokens
        yield f"'{name}' was preempted. Its {tokens} tokens {verdict} those it gets alone."


def is_unchanged(request: DemoRequest, alone: Answer) -> bool:
    return request.answer is not None and request.answer.token_ids == alone.token_ids
