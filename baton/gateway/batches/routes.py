"""The routes of the Batches API."""

import time
from functools import partial

from aiohttp import web
from grpc import StatusCode

from baton.client import BatonError
from baton.gateway.batches.creation import NewBatch, read_new_batch
from baton.gateway.batches.objects import batch_object
from baton.gateway.batches.records import BATCH_ID, Batch, new_batch_id
from baton.gateway.batches.resources import Resources
from baton.gateway.batches.runner import BatchRunner
from baton.gateway.batches.store import batches
from baton.gateway.http.context import RequestContext
from baton.gateway.http.errors import ApiError, invalid
from baton.gateway.http.middleware import Middleware
from baton.gateway.http.paging import list_object, read_page_request
from baton.gateway.http.scheduling import scheduling_headers
from baton.gateway.pipeline.callers import Identity
from baton.text.lanes import Share

MAX_PAGE = 100

_USUAL_PAGE = 20


class BatchesApi:
    def __init__(self, resources: Resources, runner: BatchRunner) -> None:
        self._resources, self._runner = resources, runner
        self._pipeline, self._database = resources.pipeline, resources.database
        self._settings = resources.settings
        # Only "auto" names no priority.
        self._tiers = self._settings.tier_priorities() | {"default": 0, "scale": 0}

    def routes(self, middleware: Middleware) -> list[web.RouteDef]:
        return [
            web.post("/v1/batches", middleware.wrap(self._create)),
            web.get("/v1/batches", middleware.wrap(self._list)),
            web.get("/v1/batches/{id}", middleware.wrap(self._retrieve)),
            web.post("/v1/batches/{id}/cancel", middleware.wrap(self._cancel)),
        ]

    async def _create(self, context: RequestContext) -> web.Response:
        caller = await self._pipeline.identify(context)
        headers = scheduling_headers(context.request.headers)
        reader = partial(read_new_batch, [*self._resources.endpoints], headers, self._tiers)
        body = await self._pipeline.read_body(context)
        batch = await self._authorize(await body.read(reader, Share(caller.tenant)), caller)
        batch = await self._database.write(
            partial(batches.create, batch=batch, settings=self._settings)
        )
        self._runner.wake()
        return context.json(batch_object(batch))

    async def _list(self, context: RequestContext) -> web.Response:
        tenant = (await self._pipeline.identify(context)).tenant
        after, limit, newest_first = read_page_request(context.request.query, _USUAL_PAGE, MAX_PAGE)
        if after and not BATCH_ID.fullmatch(after):
            raise invalid("after", "must be the id of a batch")
        if not newest_first:
            raise invalid("order", "must be desc, since batches are listed from the newest")
        page = partial(batches.page, tenant=tenant, after=after, limit=limit + 1)
        found = await self._database.read(page)
        return context.json(list_object([*map(batch_object, found[:limit])], len(found) > limit))

    async def _retrieve(self, context: RequestContext) -> web.Response:
        tenant = (await self._pipeline.identify(context)).tenant
        get = partial(batches.get, tenant=tenant, batch_id=context.request.match_info["id"])
        return context.json(batch_object(await self._database.read(get)))

    async def _cancel(self, context: RequestContext) -> web.Response:
        tenant = (await self._pipeline.identify(context)).tenant
        cancel = partial(batches.cancel, tenant=tenant, batch_id=context.request.match_info["id"])
        batch = await self._database.write(cancel)
        self._runner.wake()
        return context.json(batch_object(batch))

    async def _authorize(self, new: NewBatch, caller: Identity) -> Batch:
        """The scheduler checks its priority, and gives the token that stands in for the key."""
        batch_id = new_batch_id()
        priority = await self._usual_priority(caller) if new.priority is None else new.priority
        try:
            issued = await caller.cell.client.issue_batch_token(
                batch_id, priority, tenant=caller.tenant, api_key=caller.key
            )
        except BatonError as error:
            if error.code is not StatusCode.UNIMPLEMENTED:
                raise
            message = "the scheduler is of a release that has no batches; upgrade it"
            raise ApiError(400, "unsupported_api", message) from None
        now_s = time.time()
        return Batch(
            id=batch_id,
            tenant=caller.tenant,
            token=issued.token,
            priority=priority,
            endpoint=new.endpoint,
            completion_window=new.completion_window,
            labels=new.labels,
            input_file_id=new.input_file_id,
            output_lifetime_s=new.output_lifetime_s,
            created_s=now_s,
            expires_s=now_s + new.window_s,
        )

    async def _usual_priority(self, caller: Identity) -> int:
        """That of the flex tier, unless the key allows only less urgent ones."""
        flex, known = self._tiers["flex"], await caller.cell.catalog.caller(caller.key)
        assert flex is not None
        if known and known.HasField("most_urgent_priority"):
            return max(flex, known.most_urgent_priority, key=self._settings.urgency)
        return flex
