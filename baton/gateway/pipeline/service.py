"""Takes a request of any API from its key and its body to a cell."""

import re
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

from aiohttp import web
from grpc import StatusCode

from baton.client import BatonError
from baton.gateway.catalog import names_of
from baton.gateway.cells.affinity import Affinities
from baton.gateway.cells.loads import Demand
from baton.gateway.cells.route import Route
from baton.gateway.cells.router import Router
from baton.gateway.http.bodies import Body, BodyParser
from baton.gateway.http.context import BaseContext, RequestContext
from baton.gateway.http.errors import ApiError, from_baton, unknown_model
from baton.gateway.http.limits import RequestLimiter
from baton.gateway.http.scheduling import TENANT_HEADER, as_headers, scheduling_headers
from baton.gateway.pipeline.api import Api, Received
from baton.gateway.pipeline.callers import Identity, find_tenant, key_of
from baton.gateway.pipeline.completion import Call, Completion
from baton.gateway.pipeline.readers import read_routing
from baton.gateway.settings import ApiSettings
from baton.gateway.text.tokenizers import Tokenizers
from baton.net.protocol import EMBEDDINGS_PATH, usable_id
from baton.text.lanes import BYTES_PER_TOKEN, Share
from baton.v1.scheduler_pb2 import Caller, ModelOffer

T = TypeVar("T")


class BatchLine(NamedTuple):
    """A request that has no connection. These fields win over its body's, except the defaults."""

    body: bytes
    key: str
    tenant: str
    priority: int
    batch_id: str
    request_id: str
    default_seed: int
    default_model: str = ""


class _Source(NamedTuple):
    """What comes with a request's body."""

    key: str
    headers: Mapping[str, str]
    line: BatchLine | None = None


class Pipeline:
    """Its methods raise ApiError and BatonError."""

    def __init__(self, settings: ApiSettings, router: Router, limiter: RequestLimiter) -> None:
        self._tiers = tiers = settings.tier_priorities()
        self._tier_names = {tiers["flex"]: "flex", tiers["priority"]: "priority"}
        self._router = router
        self._pool = router.pool
        self._limiter = limiter
        self._urgency = settings.urgency
        self._pass_tools = settings.pass_tools
        self.parser = BodyParser()
        self._tokenizers = Tokenizers()
        self._affinities = Affinities()

    def close(self) -> None:
        self.parser.close()
        self._tokenizers.close()

    async def answer(self, context: RequestContext, api: Api) -> web.StreamResponse:
        return await self._serve(context, api, _source(context), Completion.answer)

    async def answer_line(
        self, context: BaseContext, api: Api, line: BatchLine
    ) -> web.StreamResponse:
        """For `Middleware.run_detached`."""
        source = _Source(line.key, as_headers(line.priority, line.request_id), line)
        return await self._serve(context, api, source, Completion.answer)

    async def identify(self, context: RequestContext) -> Identity:
        """Checks the caller's key. If that does not decide its tenant, X-Baton-Tenant does."""
        key = key_of(context)
        cell = await self._pool.authenticate(key)
        claimed = context.request.headers.get(TENANT_HEADER, "")
        return Identity(key, await find_tenant(cell, key, claimed), cell)

    async def end_session(self, context: RequestContext, session_id: str) -> None:
        key, tenant, _ = await self.identify(context)
        await self._pool.end_session(key, tenant, usable_id(session_id))

    async def read_body(self, context: BaseContext, line: BatchLine | None = None) -> Body:
        if line:
            return Body(self._limiter.take_body(context, line.body), self.parser)
        return Body(await self._limiter.read_body(context.connected()), self.parser)

    async def count_tokens(self, context: RequestContext, api: Api) -> int:
        """Those of its prompt. No request is started."""

        async def count(completion: Completion) -> int:
            if completion.model and not await completion.find_offer():
                models = await self.models(context)
                if models and completion.model not in models:
                    raise unknown_model(completion.model)
            return await completion.count_tokens()

        return await self._serve(context, api, _source(context), count)

    async def models(self, context: RequestContext) -> dict[str, list[ModelOffer]]:
        """By each name, alias and adapter, what each cell offers."""
        key = key_of(context)
        await self._pool.authenticate(key)
        named: dict[str, list[ModelOffer]] = {}
        for offer in await self._pool.list_models(key):
            for name in names_of(offer):
                named.setdefault(name, []).append(offer)
        return named

    async def _serve(
        self,
        context: BaseContext,
        api: Api,
        source: _Source,
        work: Callable[[Completion], Awaitable[T]],
    ) -> T:
        call, demand = await self._receive(context, api, source)
        try:
            return await self._router.serve(context, demand, partial(self._in_cell, call, work))
        except BatonError as error:
            if api.field_names and error.code is StatusCode.INVALID_ARGUMENT:
                raise _renamed(from_baton(error), api) from None
            raise
        except ApiError as error:
            _renamed(error, api)
            raise

    async def _receive(
        self, context: BaseContext, api: Api, source: _Source
    ) -> tuple[Call, Demand]:
        key, headers, line = source
        voucher = await self._pool.authenticate(key)
        caller = await voucher.catalog.caller(key)
        share = self._share(caller, line.priority if line else None) or Share()
        body = await self.read_body(context, line)
        tiers = self._tiers | {name: self._tiers[same] for name, same in api.tiers.items()}
        recognises = len(self._pool.cells) > 1 and not line and api.path != EMBEDDINGS_PATH
        read = partial(read_routing, headers, tiers, recognises)
        options, session, streams = await body.read(read, share)
        if line:  # even the tenant with no name wins over the body's
            options |= {"tenant": line.tenant, "batch_id": line.batch_id}
            options["model"] = options["model"] or line.default_model
        context.id = options["request_id"] or context.id
        if streams:
            context.connected()  # or it is refused before it has cost anything
        if api.path != EMBEDDINGS_PATH:
            context.session = session
        if api.prepare:
            whose = partial(find_tenant, voucher, key, options["tenant"] or "")
            add_history = partial(self._add_history, context, body)
            api = await api.prepare(Received(context, body, share, whose, add_history))
        model = options["model"] or await self._pool.default_model(key)
        options |= {"api_key": key, "model": model}
        if context.session.id or context.session.ends:
            options |= {"session_id": context.session.id, "ends_session": context.session.ends}
        tier = self._tier_names.get(options["priority"], "default")
        seed = line.default_seed if line else None
        call = Call(context, api, body, options, tier, self._pass_tools, seed)
        return call, self._demand(call, caller)

    def _demand(self, call: Call, caller: Caller | None) -> Demand:
        options, tokens = call.options, call.context.body_bytes // BYTES_PER_TOKEN
        tenant = caller.tenant if caller and caller.tenant_is_fixed else options["tenant"] or ""
        affinity = self._affinities.of(tenant, call.context.session, tokens)
        priority = self._priority(caller, options["priority"])
        return Demand(options["api_key"] or "", options["model"] or "", priority, tokens, affinity)

    def _add_history(self, context: BaseContext, body: Body, history: bytes) -> None:
        self._limiter.take_history(context, history)
        body.expect_history(history)

    async def _in_cell(
        self, call: Call, work: Callable[[Completion], Awaitable[T]], route: Route
    ) -> T:
        caller = await route.cell.catalog.caller(route.demand.key, call.options["tenant"] or "")
        share = self._share(caller, call.options["priority"])
        return await work(Completion(call, route, share, self._limiter, self._tokenizers))

    def _priority(self, caller: Caller | None, claimed: int | None) -> int:
        """What a scheduler will make of it."""
        if claimed is not None:
            return claimed
        return max(0, caller.most_urgent_priority if caller else 0, key=self._urgency)

    def _share(self, caller: Caller | None, priority: int | None) -> Share | None:
        """A priority that the key may not use gains nothing here, and the scheduler refuses it."""
        if caller is None:
            return None
        urgency = self._urgency(priority or 0)
        if caller.HasField("most_urgent_priority"):
            urgency = max(urgency, self._urgency(caller.most_urgent_priority))
        return Share(caller.tenant, caller.weight, urgency)


def _source(context: RequestContext) -> _Source:
    return _Source(key_of(context), scheduling_headers(context.request.headers))


def _renamed(error: ApiError, api: Api) -> ApiError:
    """Gives it the API's own name for the field that it begins with. Indexes would not match."""
    if error.is_from_translation:
        return error
    found = re.match(r"(\w+)(?:\[\d+\]\S*?(?:\.([\w=]+))?(?= ))?", error.message)
    if found and (name := api.field_names.get(found[1])):
        place = f"{found[2]} in {name}" if found[2] else name
        error.message = place + error.message[found.end() :]
    error.param = error.param and api.field_names.get(error.param.partition("[")[0], error.param)
    return error
