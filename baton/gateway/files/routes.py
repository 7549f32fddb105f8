"""The routes of the Files API."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from typing import Any
from urllib.parse import quote

from aiohttp import web

from baton.gateway.files.form import MAX_FORM_BYTES, PURPOSES, check_purpose, read_form
from baton.gateway.http import limits
from baton.gateway.http.context import RequestContext
from baton.gateway.http.errors import ApiError
from baton.gateway.http.middleware import Middleware
from baton.gateway.http.paging import list_object, read_page_request
from baton.gateway.pipeline.service import Pipeline
from baton.gateway.settings import ApiSettings
from baton.gateway.storage.file_writer import StoredFile, check_file_size
from baton.gateway.storage.files import FileStore
from baton.gateway.storage.sweeper import Sweeper

MAX_TRANSFERS = 64  # of one tenant in one gateway. Each holds a chunk or two in memory

_MAX_PAGE = 10_000
_LISTED_PURPOSES = (*PURPOSES, "batch_output", "assistants_output", "fine-tune-results")


class FilesApi:
    def __init__(
        self, pipeline: Pipeline, store: FileStore, sweeper: Sweeper, settings: ApiSettings
    ) -> None:
        self._pipeline = pipeline
        self._store = store
        self._sweeper = sweeper
        self._settings = settings
        self._transfers: Counter[str] = Counter()

    def routes(self, middleware: Middleware) -> list[web.RouteDef]:
        wrap = middleware.wrap
        return [
            web.post("/v1/files", wrap(self._upload)),
            web.get("/v1/files", wrap(self._list)),
            web.get("/v1/files/{id}", wrap(self._retrieve)),
            web.get("/v1/files/{id}/content", wrap(self._download), allow_head=False),
            web.delete("/v1/files/{id}", wrap(self._delete)),
        ]

    async def _upload(self, context: RequestContext) -> web.Response:
        tenant = await self._tenant(context)
        least_bytes = max(0, (context.request.content_length or 0) - MAX_FORM_BYTES)
        check_file_size(least_bytes, self._settings)
        with self._transfer(tenant):
            async with self._store.writer(tenant, expected_bytes=least_bytes) as writer:
                file = await writer.finish(*await read_form(context.request, writer))
        return context.json(_file_object(file))

    async def _list(self, context: RequestContext) -> web.Response:
        tenant, query = await self._tenant(context), context.request.query
        if purpose := query.get("purpose", ""):
            check_purpose(purpose, _LISTED_PURPOSES)
        request = read_page_request(query, _MAX_PAGE, _MAX_PAGE)
        page = await self._store.page(tenant, purpose, request)
        return context.json(list_object(list(map(_file_object, page.files)), page.has_more))

    async def _retrieve(self, context: RequestContext) -> web.Response:
        file = await self._store.get(await self._tenant(context), context.request.match_info["id"])
        return context.json(_file_object(file))

    async def _download(self, context: RequestContext) -> web.StreamResponse:
        tenant = await self._tenant(context)
        with self._transfer(tenant):
            file = await self._store.get(tenant, context.request.match_info["id"])
            return await _send(context, file, self._store.read(file.id, file.size_bytes))

    async def _delete(self, context: RequestContext) -> web.Response:
        file_id = context.request.match_info["id"]
        await self._store.delete(await self._tenant(context), file_id)
        self._sweeper.wake()
        return context.json({"id": file_id, "object": "file", "deleted": True})

    async def _tenant(self, context: RequestContext) -> str:
        return (await self._pipeline.identify(context)).tenant

    @contextlib.contextmanager
    def _transfer(self, tenant: str) -> Iterator[None]:
        if self._transfers[tenant] >= MAX_TRANSFERS:
            message = f"this tenant has {MAX_TRANSFERS} uploads and downloads open; retry later"
            raise ApiError(429, "rate_limit_exceeded", message)
        self._transfers[tenant] += 1
        try:
            yield
        finally:
            self._transfers -= Counter([tenant])


async def _send(
    context: RequestContext, file: StoredFile, chunks: AsyncIterator[bytes]
) -> web.StreamResponse:
    """A failure after the head cuts the connection, so that nobody takes a part for the whole."""
    headers = {
        "Content-Type": "application/octet-stream",
        "Content-Length": str(file.size_bytes),
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(file.filename, safe='')}",
        "X-Content-Type-Options": "nosniff",
    }
    response = web.StreamResponse(headers=context.headers() | headers)
    chunk = await anext(chunks, b"")
    await response.prepare(context.request)
    try:
        while chunk:
            async with asyncio.timeout(limits.BODY_TIMEOUT_S):
                await response.write(chunk)
            chunk = await anext(chunks, b"")
    except (ApiError, TimeoutError):
        if transport := context.request.transport:
            transport.abort()
        raise ConnectionResetError from None
    return response


def _file_object(file: StoredFile) -> dict[str, Any]:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.size_bytes,
        "created_at": int(file.created_s),
        "expires_at": int(file.expires_s),
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
        "status_details": None,
    }
