import contextlib
import time
from dataclasses import dataclass
from typing import Any

from rich.console import Console, Group
from rich.live import Live

from baton.cli.flags import Origin
from baton.config.settings import Settings, option
from baton.v1 import insight_pb2
from baton_cli.cells import Answers, CellsSettings, Poller, polling
from baton_cli.connection import CALL_TIMEOUT_S, OperatorClient
from baton_cli.views.output import as_dict, open_console, print_json
from baton_cli.views.screen import Snapshot, frame

_ALL_ROWS = 10**9


@dataclass(frozen=True, kw_only=True)
class TopSettings(Settings):
    """How `top` shows the cluster."""

    refresh_s: float = option(1.0, "Time between two looks.", minimum=0.1, maximum=3600)
    json: bool = option(False, "Print JSON, once.")


def run(connection: CellsSettings, settings: TopSettings, origin: Origin) -> None:
    console = open_console()
    with polling(connection, origin, _look) as cells:
        answers = cells.poll_all()
        if settings.json:
            print_json(answers.as_json(_as_json))
        elif console.is_terminal and not console.is_dumb_terminal:
            with contextlib.suppress(KeyboardInterrupt):
                _watch(cells, answers, console, settings.refresh_s)
        else:
            console.print(_screen(answers, _ALL_ROWS))


def _look(client: OperatorClient) -> Snapshot:
    return Snapshot(
        client.cluster(timeout_s=CALL_TIMEOUT_S),
        client.call(client.insight.GetActivity, insight_pb2.GetActivityRequest()),
    )


def _as_json(snapshot: Snapshot) -> dict[str, Any]:
    return {"cluster": as_dict(snapshot.cluster), "activity": as_dict(snapshot.activity)}


def _screen(answers: Answers[Snapshot], height: int) -> Group:
    return Group(*answers.complaints(), frame(answers.values, height))


def _watch(
    cells: Poller[Snapshot], answers: Answers[Snapshot], console: Console, refresh_s: float
) -> None:
    """It outlasts a scheduler's restart, which is when people watch."""
    with Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.update(_screen(answers, console.height), refresh=True)
            time.sleep(refresh_s)
            answers = cells.poll(wait_s=refresh_s)
