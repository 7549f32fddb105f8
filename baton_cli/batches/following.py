"""Follows a batch to its end, and saves its results."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from baton.errors import StartupError
from baton_cli.batches.client import GatewayClient, GatewayError
from baton_cli.batches.local_files import Destination, partial_file
from baton_cli.runs.progress import note, progress

T = TypeVar("T")

Batch = dict[str, Any]  # as the API shows it

POLL_S = 0.5

_ENDS = ("completed", "failed", "expired", "cancelled")


async def wait_until_validated(client: GatewayClient, batch: Batch) -> Batch:
    while batch["status"] == "validating":
        batch = await _look_again(client, batch)
    return batch


async def wait_until_ended(client: GatewayClient, batch: Batch) -> Batch:
    with progress("Requests", batch["request_counts"]["total"]) as advance:
        while batch["status"] not in _ENDS:
            advance(batch["request_counts"]["completed"] + batch["request_counts"]["failed"])
            batch = await _look_again(client, batch)
    return batch


async def save_results(client: GatewayClient, batch: Batch, destination: Destination) -> None:
    """Neither file is touched before both have come."""
    ids = {destination.results: batch["output_file_id"], destination.errors: batch["error_file_id"]}
    if not any(ids.values()):
        return
    try:
        with contextlib.ExitStack() as stack:
            whole = {path: stack.enter_context(partial_file(path)) for path in ids if ids[path]}
            for path, download in whole.items():
                await _despite_outages(partial(_download, client, ids[path], download))
            destination.check(None)  # a batch may take a day
            for path in ids:
                if path in whole:
                    whole[path].replace(path)
                    note(f"Wrote {path}")
                else:
                    path.unlink(missing_ok=True)  # or it would be taken for this batch's
    except OSError as error:
        raise StartupError(f"cannot save {str(destination.results)!r}: {error.strerror}") from None


async def _download(client: GatewayClient, file_id: str, path: Path) -> None:
    with path.open("wb") as file:
        await client.download(file_id, file)


async def _look_again(client: GatewayClient, batch: Batch) -> Batch:
    await asyncio.sleep(POLL_S)
    return await _despite_outages(partial(client.call, "GET", f"batches/{batch['id']}"))


async def _despite_outages(call: Callable[[], Awaitable[T]]) -> T:
    """The batch outlasts them, so its follower does too."""
    has_said = False
    while True:
        try:
            return await call()
        except GatewayError as error:
            if not error.is_temporary:
                raise
            if not has_said:
                note(f"Waiting: {error.message}")
            has_said = True
        await asyncio.sleep(2 * POLL_S)
