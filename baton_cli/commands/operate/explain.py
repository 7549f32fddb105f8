from dataclasses import dataclass
from datetime import datetime
from typing import Annotated

import typer

from baton.client.request import build_message
from baton.config.settings import SettingError, Settings, option
from baton.v1 import insight_pb2 as pb
from baton_cli.connection import ConnectionSettings, connect
from baton_cli.views.explanation import render
from baton_cli.views.output import as_dict, open_console, print_json
from baton_cli.views.times import parse_unix_s


@dataclass(frozen=True, kw_only=True)
class ExplainSettings(Settings):
    """Which requests `explain` tells of."""

    slowest: bool = option(False, "Find the slowest requests, when no id is known.")
    by: str = option("ttft", "What makes a request slow.", choices=("ttft", "tpot", "duration"))
    count: int = option(3, "How many of the slowest to show.", minimum=1, maximum=100)
    tenant: str | None = option(None, "Only this tenant's requests.")
    since: str | None = option(None, "Only the slowest since then: 10m, 14:05 or an ISO date.")
    until: str | None = option(None, "Only the slowest that had arrived by then.")
    json: bool = option(False, "Print JSON.")


def run(
    connection: ConnectionSettings,
    settings: ExplainSettings,
    request_id: Annotated[
        str | None, typer.Argument(help="A request's id, or its trace's.", show_default=False)
    ] = None,
) -> None:
    if (request_id is None) != settings.slowest:
        raise SettingError("give either a request's id or --slowest")
    if request_id is not None and (settings.since or settings.until):
        raise SettingError("--since and --until go with --slowest, not with an id")
    response: pb.ExplainResponse | pb.ListSlowestResponse
    with connect(connection) as client:
        if request_id is None:
            response = client.call(client.insight.ListSlowest, _search(settings))
        else:
            named = build_message(pb.ExplainRequest, request_id=request_id, tenant=settings.tenant)
            response = client.call(client.insight.Explain, named)
    if settings.json:
        print_json(as_dict(response))
        return
    console = open_console()
    if not response.stories:
        console.print("No live or recent request matches.")
    for index, story in enumerate(response.stories):
        console.line(min(index, 1))
        console.print(*render(story), sep="\n")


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
