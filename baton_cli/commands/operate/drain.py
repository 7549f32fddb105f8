from dataclasses import dataclass
from typing import Annotated

import typer

from baton.cli.terminal import one_line
from baton.client.request import MAX_TIMEOUT_S
from baton.config.settings import Settings, option
from baton_cli.connection import ConnectionSettings, connect


@dataclass(frozen=True, kw_only=True)
class DrainSettings(Settings):
    """How long `drain` waits."""

    wait_s: float | None = option(
        None,
        "Stop waiting after this long. The drain goes on.",
        minimum=0.001,
        maximum=MAX_TIMEOUT_S,
    )


def run(
    worker: Annotated[str, typer.Argument(help="A name that `baton status` lists.")],
    connection: ConnectionSettings,
    settings: DrainSettings,
) -> None:
    with connect(connection) as client:
        client.drain(worker, timeout_s=settings.wait_s)
    print(f"{one_line(worker)} is drained")
