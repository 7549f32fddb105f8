import asyncio
import contextlib
import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from baton.cli.terminal import one_line
from baton.config.settings import SettingError, Settings, option
from baton.gateway.batches.records import BATCH_ID
from baton_cli.batches import following
from baton_cli.batches.client import (
    GatewayClient,
    GatewayConnectionSettings,
    GatewayError,
    connect,
)
from baton_cli.batches.following import Batch
from baton_cli.batches.local_files import Destination, find_endpoint, open_source
from baton_cli.runs.progress import note
from baton_cli.views.output import print_json


@dataclass(frozen=True, kw_only=True)
class BatchSettings(Settings):
    """What `batch` sends, and where it saves the results."""

    output: Path | None = option(
        None, "Where to save the results. By default, NAME.results.jsonl beside NAME.jsonl."
    )
    overwrite: bool = option(False, "Replace the results and the errors of an earlier run.")
    priority: int | None = option(None, "Lower is more urgent. By default, the flex tier's.")
    completion_window: str = option("24h", "How long the batch may take, such as 30m or 2d.")
    cancel: bool = option(False, "Cancel the batch whose id is given, and save what it has.")
    json: bool = option(False, "Print JSON.")


def run(
    file: Annotated[
        str, typer.Argument(help="A JSONL file of requests, or the id of a batch to come back to.")
    ],
    connection: GatewayConnectionSettings,
    settings: BatchSettings,
    config: Path | None,
) -> None:
    source = None if BATCH_ID.fullmatch(file) else Path(os.path.expanduser(file))
    if source and settings.cancel:
        raise SettingError("--cancel needs the id of a batch, in place of a file")
    usual = Path(f"{file.removesuffix('.jsonl')}.results.jsonl")
    destination = Destination.beside(settings.output or usual, settings.overwrite)
    flags = _flags_to_come_back(connection, destination, config)

    async def send_and_follow() -> Batch:
        async with connect(connection) as client:
            if source:
                batch = await _send(client, source, settings, destination)
            else:
                destination.check(None)
                method, action = ("POST", "/cancel") if settings.cancel else ("GET", "")
                batch = await client.call(method, f"batches/{file}{action}")
            command = shlex.join(["baton", "batch", batch["id"], *flags])
            return await _follow(client, batch, destination, command, is_new=bool(source))

    _report(asyncio.run(send_and_follow()), destination, settings.json)


async def _send(
    client: GatewayClient, source: Path, settings: BatchSettings, destination: Destination
) -> Batch:
    with open_source(source) as file:
        destination.check(source)
        body: dict[str, object] = {"endpoint": find_endpoint(file), "priority": settings.priority}
        file.seek(0)
        name = os.fsencode(source.name).decode(errors="replace")
        file_id = await client.upload(file, one_line(name))
    body |= {"input_file_id": file_id, "completion_window": settings.completion_window}
    try:
        return await client.call("POST", "batches", json=body)
    except GatewayError:
        await _delete_upload(client, file_id)
        raise


async def _delete_upload(client: GatewayClient, file_id: str) -> None:
    """It would count against the tenant's limits, and a batch keeps what it needs of it."""
    with contextlib.suppress(GatewayError):
        await client.call("DELETE", f"files/{file_id}")


async def _follow(
    client: GatewayClient, batch: Batch, destination: Destination, command: str, is_new: bool
) -> Batch:
    try:
        if is_new:
            note(f"Started {batch['id']}")
            await _delete_upload(client, batch["input_file_id"])
        batch = await following.wait_until_validated(client, batch)
        batch = await following.wait_until_ended(client, batch)
        await following.save_results(client, batch, destination)
    except BaseException:  # Ctrl-C too
        typer.echo(f"The batch is kept. To come back to it: {command}", err=True)
        raise
    return batch


def _flags_to_come_back(
    connection: GatewayConnectionSettings, destination: Destination, config: Path | None
) -> list[str]:
    """All but a key itself."""
    values = {
        "--config": config,
        "--gateway": connection.gateway,
        "--https-ca": connection.https_ca,
        "--api-key-file": connection.api_key_file,
        "--tenant": connection.tenant,
        "--output": destination.results,
    }
    words = [word for flag, value in values.items() if value for word in (flag, str(value))]
    return [*words, "--overwrite"] if destination.may_overwrite else words


def _report(batch: Batch, destination: Destination, as_json: bool) -> None:
    counts, usage = batch["request_counts"], batch["usage"]
    if as_json:
        print_json(batch)
    elif counts["total"]:
        print(
            f"{counts['completed']:,} of {counts['total']:,} requests completed, with "
            f"{usage['input_tokens']:,} tokens in and {usage['output_tokens']:,} out"
        )
    for error in batch["errors"]["data"] if batch["errors"] else ():
        note(f"line {error['line']}: {error['message']}" if error["line"] else error["message"])
    failures = f"{counts['failed']:,} did not complete, and {destination.errors} says why"
    if batch["status"] != "completed":
        rest = failures if counts["failed"] else "none of it ran"
        raise typer.TyperException(f"the batch's status is {batch['status']}: {rest}")
    if counts["failed"]:
        raise typer.TyperException(failures)
