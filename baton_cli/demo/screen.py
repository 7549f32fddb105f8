"""The demo's live table and its summary."""

from collections.abc import Iterator

from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from baton.cli.terminal import one_line
from baton.client import Answer
from baton_cli.demo.story import Job

_FIXED_COLUMNS = 60  # what the table takes beside the text


def table(jobs: list[Job], width: int) -> Table:
    grid = Table("request", "priority", "state", "tokens", "", "answer", box=None)
    for column, column_width in zip(grid.columns, (12, 8, 11, 12, 4), strict=False):
        column.width, column.no_wrap = column_width, True
    for job in jobs:
        color = "yellow" if job.yielded else "magenta" if job.priority == 0 else "cyan"
        total = job.tokens if job.answer else job.max_tokens
        tail = one_line(job.text)[-max(width - _FIXED_COLUMNS, 10) :]
        grid.add_row(
            Text(job.name, color),
            str(job.priority),
            Text(job.state, "bold yellow" if job.yielded else ""),
            ProgressBar(total, job.tokens, complete_style=color, finished_style="green"),
            str(job.tokens),
            Text(tail, "dim" if job.yielded else "", no_wrap=True, overflow="crop"),
        )
    return grid


def summary(jobs: list[Job], victims: list[tuple[Job, Answer]]) -> Iterator[str]:
    urgent = next(job for job in jobs if job.priority == 0)
    yield f"Urgent answer: {one_line(urgent.text)}"
    yield (
        f"With every slot taken, it began after {urgent.first_token_s * 1000:.0f} ms "
        f"and was complete after {urgent.total_s * 1000:.0f} ms."
    )
    for job, alone in victims:
        verdict = "equal" if unharmed(job, alone) else "DIFFER from"
        yield f"'{job.name}' was preempted. Its {job.tokens} tokens {verdict} those it gets alone."


def unharmed(job: Job, alone: Answer) -> bool:
    return job.answer is not None and job.answer.token_ids == alone.token_ids
