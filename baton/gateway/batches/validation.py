"""Checks a batch's input file, and copies its lines to where gateways can lease them."""

import asyncio
import contextlib
import json
import re
import time
from collections.abc import AsyncIterator
from functools import partial

from grpc import StatusCode
from sqlalchemy import Connection

from baton.client import BatonError
from baton.gateway.batches.input_file import MAX_LINE_BYTES, LineSplitter, TextLine
from baton.gateway.batches.records import Batch, BatchError, Line, Status, batch_error
from baton.gateway.batches.requests import LineRequest, line_digest, read_request
from baton.gateway.batches.resources import Resources
from baton.gateway.batches.store import batches, lines
from baton.gateway.catalog import meant_by_no_name, names_of
from baton.gateway.cells.cell import Cell
from baton.gateway.http.bodies import Body
from baton.gateway.http.errors import ApiError, shortened, unknown_model
from baton.text.lanes import Share
from baton.v1.scheduler_pb2 import ModelOffer

MAX_LINES = 50_000
MAX_ERRORS = 100
# After a scheduler's restart, one model's workers may be back before another's.
UNKNOWN_MODEL_S = 10.0

_SLICE_BYTES = 2**14  # read in one turn of the event loop
_LISTING_S = 5.0


class _NotNow(Exception):
    """The batch has been stopped, or must wait for a scheduler."""


class Validation:
    """It can be run again after a failure, and by two gateways at once."""

    def __init__(self, batch: Batch, resources: Resources) -> None:
        self._batch = batch
        self._resources = resources
        self._database = resources.database
        self._share = Share(batch.tenant, urgency=resources.settings.urgency(batch.priority))
        self._splitter = LineSplitter()
        self._errors: list[BatchError] = []
        self._numbers: dict[bytes, int] = {}  # of the lines so far, by their custom_id's digest
        self._first: tuple[int, str] | None = None  # the first good line's number and model
        self._model = ""  # the batch's, even if its lines name none
        self._unsaved: list[Line] = []

    async def run(self) -> None:
        with contextlib.suppress(_NotNow):
            try:
                await self._read_file()
            except UnicodeError:
                message = "the text is damaged at this line or soon after; save it as UTF-8"
                self._errors.append(
                    batch_error("invalid_file", message, line=self._splitter.number)
                )
            if not (self._errors or self._numbers):
                self._errors.append(batch_error("empty_file", "the file has no requests"))
            await self._save()
            await self._database.write(self._conclude)

    async def _read_file(self) -> None:
        read_bytes = 0
        async for piece in self._slices():
            for line in self._splitter.split(piece):
                if not await self._check(line):
                    return
            read_bytes += len(piece)
            if read_bytes >= lines.PAGE_BYTES or len(self._unsaved) >= lines.PAGE_LINES:
                await self._save()
                read_bytes = 0
            await asyncio.sleep(0)

    async def _slices(self) -> AsyncIterator[bytes]:
        """The last is empty."""
        batch = self._batch
        async for chunk in self._resources.files.read(batch.input_file_id, batch.input_bytes):
            for start in range(0, len(chunk), _SLICE_BYTES):
                yield chunk[start : start + _SLICE_BYTES]
        yield b""

    async def _check(self, line: TextLine) -> bool:
        """False: there is no use in reading on."""
        if len(self._numbers) >= MAX_LINES:
            message = f"the file has over {MAX_LINES:,} requests, which is the limit; split it"
            self._errors.append(batch_error("too_many_requests", message, line=line.number))
            return False
        try:
            await self._take(line.number, await self._read(line))
        except ApiError as error:
            if error.status >= 500:
                raise
            self._errors.append(_as_batch_error(error, line.number))
        return len(self._errors) < MAX_ERRORS

    async def _read(self, line: TextLine) -> LineRequest:
        if line.pieces is None:
            message = f"the line is over {MAX_LINE_BYTES // 2**20} MiB, which is the limit"
            raise ApiError(413, "line_too_long", message)
        reader = partial(read_request, self._batch.endpoint)
        return await Body(line.pieces, self._resources.pipeline.parser).read(reader, self._share)

    async def _take(self, number: int, request: LineRequest) -> None:
        custom_id = json.dumps(request.custom_id)
        earlier = self._numbers.setdefault(line_digest(self._batch.id, custom_id), number)
        if earlier != number:
            message = f"custom_id {shortened(request.custom_id)!r} is also that of line {earlier}"
            raise ApiError(400, "duplicate_custom_id", message, param="custom_id")
        if self._first is None:
            self._first = (number, request.model)
            self._model = await self._find_model(request.model)
        elif request.model != self._first[1]:
            message = (
                f"model is {shortened(request.model)!r}, but line {self._first[0]} has "
                f"{shortened(self._first[1])!r}; make a batch for each model"
            )
            raise ApiError(400, "mismatched_model", message, param="body.model")
        self._unsaved.append(Line(number, request.choices, custom_id, request.body))

    async def _find_model(self, model: str) -> str:
        """A model that is missing later has an outage, for which the lines wait."""
        offers, have_all_said = await self._list_models()
        if any(model in names_of(offer) for offer in offers):
            return model
        if not model and (meant := meant_by_no_name(offers)):
            if len(meant) == 1:
                return meant[0].name
            names = sorted({offer.name for offer in offers})
            message = f"model must be set, to one of {', '.join(map(repr, names[:16]))}"
            raise ApiError(400, "missing_required_parameter", message, param="body.model")
        since_s = (self._batch.model_unknown_s or time.time()) if model and have_all_said else None
        if since_s and time.time() - since_s >= UNKNOWN_MODEL_S:
            raise unknown_model(model)
        later = {"model_unknown_s": since_s, "due_s": batches.NOW_S + 1}
        await self._database.write(lambda it: batches.change(it, self._batch, **later))
        raise _NotNow

    async def _list_models(self) -> tuple[list[ModelOffer], bool]:
        """Those of all cells, and whether every cell has said what it has."""
        offers: list[ModelOffer] = []
        token = self._batch.token

        async def ask(cell: Cell) -> StatusCode:
            try:
                offers.extend(await cell.client.list_models(api_key=token, timeout_s=_LISTING_S))
            except BatonError as error:
                return error.code
            return StatusCode.OK

        codes = set(await asyncio.gather(*map(ask, self._resources.pool.cells)))
        if codes == {StatusCode.UNAUTHENTICATED}:
            await self._resources.end_revoked(self._batch.id)
            raise _NotNow
        return offers, bool(offers) and codes <= {StatusCode.OK, StatusCode.UNAUTHENTICATED}

    async def _save(self) -> None:
        page, self._unsaved = [] if self._errors else self._unsaved, []
        if not await self._database.write(partial(lines.add, batch=self._batch, lines=page)):
            raise _NotNow

    def _conclude(self, connection: Connection) -> None:
        batch, now_s = self._batch, time.time()
        if self._errors:
            failed = {"status": Status.FAILED, "outcome": Status.FAILED, "errors": self._errors}
            batches.change(connection, batch, **failed, token="", ended_s=now_s, sweep_s=now_s)
        else:
            begun = {"status": Status.IN_PROGRESS, "in_progress_s": now_s, "due_s": 0}
            batches.change(connection, batch, **begun, model=self._model, total=len(self._numbers))
        batches.release_input(connection, batch)


def _as_batch_error(error: ApiError, number: int) -> BatchError:
    if error.code != "invalid_json":
        return batch_error(error.code, error.message, param=error.param, line=number)
    message = re.sub(r"^the body", "the line", error.message).replace("at line 1, ", "at ")
    advice = "the file must be UTF-8, with one JSON object on each line"
    return batch_error("invalid_json_line", f"{message}; {advice}", line=number)
