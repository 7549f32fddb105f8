import contextlib
import time
from dataclasses import dataclass

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from baton.cli.terminal import one_line
from baton.client import BatonError
from baton.config.settings import Settings, option
from baton.v1 import insight_pb2, scheduler_pb2
from baton_cli.connection import CALL_TIMEOUT_S, ConnectionSettings, OperatorClient, connect
from baton_cli.views.output import as_dict, open_console, print_json
from baton_cli.views.screen import frame

_ALL_ROWS = 10**9

_Snapshot = tuple[scheduler_pb2.GetClusterResponse, insight_pb2.GetActivityResponse]


@dataclass(frozen=True, kw_only=True)
class TopSettings(Settings):
    """How `top` shows the cluster."""

    refresh_s: float = option(1.0, "Time between two looks.", minimum=0.1, maximum=3600)
    json: bool = option(False, "Print JSON, once.")


def run(connection: ConnectionSettings, settings: TopSettings) -> None:
    console = open_console()
    with connect(connection) as client:
        cluster, activity = snapshot = _poll(client)
        if settings.json:
            print_json({"cluster": as_dict(cluster), "activity": as_dict(activity)})
        elif console.is_terminal and not console.is_dumb_terminal:
            with contextlib.suppress(KeyboardInterrupt):
                _watch(client, snapshot, console, settings.refresh_s)
        else:
            console.print(frame(cluster, activity, _ALL_ROWS))


def _poll(client: OperatorClient) -> _Snapshot:
    return (
        client.cluster(timeout_s=CALL_TIMEOUT_S),
        client.call(client.insight.GetActivity, insight_pb2.GetActivityRequest()),
    )


def _watch(client: OperatorClient, snapshot: _Snapshot, console: Console, refresh_s: float) -> None:
    """It outlasts a scheduler's restart, which is when people watch."""
    trouble: list[RenderableType] = []
    with Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.update(Group(*trouble, frame(*snapshot, console.height)), refresh=True)
            time.sleep(refresh_s)
            try:
                snapshot, trouble = _poll(client), []
            except BatonError as error:
                trouble = [Text(f"Out of date: {one_line(str(error))}", "bold red")]
