from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated

import typer
from grpc import StatusCode

from baton.cli.flags import Origin
from baton.client.request import build_message
from baton.config.settings import SettingError, Settings, option
from baton.net.protocol import usable_id
from baton.v1 import insight_pb2 as pb
from baton_cli.cells import CellsSettings, polling
from baton_cli.connection import OperatorClient
from baton_cli.views.explanation import render, session_summary
from baton_cli.views.output import as_dict, open_console, print_json
from baton_cli.views.times import parse_unix_s

_Response = pb.ExplainResponse | pb.ListSlowestResponse


@dataclass(frozen=True, kw_only=True)
class ExplainSettings(Settings):
    """Which requests `explain` tells of."""

    slowest: bool = option(False, "Find the slowest requests, when no id is known.")
    session: str | None = option(None, "Show the latest turns of this session.")
    by: str = option("ttft", "What makes a request slow.", choices=("ttft", "tpot", "duration"))
    count: int = option(3, "How many of the slowest to show.", minimum=1, maximum=100)
    tenant: str | None = option(None, "Only this tenant's requests.")
    since: str | None = option(None, "Only the slowest since then: 10m, 14:05 or an ISO date.")
    until: str | None = option(None, "Only the slowest that had arrived by then.")
    json: bool = option(False, "Print JSON.")


def run(
    connection: CellsSettings,
    settings: ExplainSettings,
    origin: Origin,
    request_id: Annotated[
        str | None, typer.Argument(help="A request's id, or its trace's.", show_default=False)
    ] = None,
) -> None:
    if (request_id is not None) + settings.slowest + bool(settings.session) != 1:
        raise SettingError("give either a request's id or --slowest, or else --session")
    if not settings.slowest and (settings.since or settings.until):
        raise SettingError("--since and --until go with --slowest, not with an id")
    with polling(connection, origin, _question(request_id, settings)) as cells:
        answers = cells.poll_all()
    # A request is in few of the cells, and the others have nothing to complain of.
    answers.errors = {
        cell: error
        for cell, error in answers.errors.items()
        if error.code is not StatusCode.NOT_FOUND
    }
    stories = _in_order(answers.values, settings)
    if settings.json:
        print_json(answers.as_json(as_dict))
        return
    console = open_console()
    if not stories:
        console.print("No live or recent request matches.")
    for index, (story, cell) in enumerate(stories):
        console.line(min(index, 1))
        console.print(*render(story, cell), sep="\n")
    if settings.session:
        console.print(session_summary([story for story, _ in stories]))
    for complaint in answers.complaints():
        console.print(complaint)


def _question(
    request_id: str | None, settings: ExplainSettings
) -> Callable[[OperatorClient], _Response]:
    if settings.slowest:
        search = _search(settings)
        return lambda client: client.call(client.insight.ListSlowest, search)
    ids = {"request_id": request_id, "session_id": settings.session and usable_id(settings.session)}
    named = build_message(pb.ExplainRequest, **ids, tenant=settings.tenant)
    return lambda client: client.call(client.insight.Explain, named)


def _in_order(cells: dict[str, _Response], settings: ExplainSettings) -> list[tuple[pb.Story, str]]:
    """The slowest of all cells, or the stories of one request or session, in order of time."""
    stories = [(story, cell) for cell, response in cells.items() for story in response.stories]
    if not settings.slowest:
        return sorted(stories, key=lambda each: each[0].summary.arrival_unix_s)
    stories.sort(key=lambda each: -_slowness_ms(each[0].summary, settings.by))
    return stories[: settings.count]


def _slowness_ms(summary: pb.RequestSummary, by: str) -> float:
    if by == "tpot":
        return summary.tpot_ms
    return summary.ttft_ms if by == "ttft" and summary.HasField("ttft_ms") else summary.duration_ms


def _search(settings: ExplainSettings) -> pb.ListSlowestRequest:
    now = datetime.now()
    since_s = parse_unix_s(settings.since, "--since", now) if settings.since else 0
    until_s = parse_unix_s(settings.until, "--until", now) if settings.until else 0
    if since_s > until_s > 0:
        raise SettingError("--since must be before --until")
    return build_message(
        pb.ListSlowestRequest,
        count=settings.count,
        tenant=settings.tenant,
        since_unix_s=since_s,
        until_unix_s=until_s,
        by=f"SLOWNESS_{settings.by.upper()}",
    )
