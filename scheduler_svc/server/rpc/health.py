"""Health and readiness, over HTTP and gRPC."""

import asyncio

from aiohttp import web
from grpc_health.v1 import health, health_pb2

from baton.net.http import healthz, readiness
from scheduler_svc.server.auth.access import Access
from scheduler_svc.server.errors import Refusal
from scheduler_svc.server.requests.manager import RequestManager
from scheduler_svc.server.rpc.handlers import Context, bearer_key, set_status
from scheduler_svc.server.workers.pool import WorkerPool

CLIENT_SERVICE = "baton.v1.SchedulerService"
WORKER_SERVICE = "baton.v1.WorkerService"

_INTERVAL_S = 0.25

_Response = health_pb2.HealthCheckResponse


def http_app(pool: WorkerPool) -> web.Application:
    async def readyz(_: web.Request) -> web.Response:
        return readiness(pool.ready)

    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz)])
    return app


class Health(health.aio.HealthServicer):
    """The client service follows /readyz. Workers must reach a scheduler that is not ready.

    The service `CLIENT_SERVICE/MODEL` tells a client about one model, or with no name about any.
    """

    def __init__(self, pool: WorkerPool, manager: RequestManager, access: Access) -> None:
        super().__init__()
        self._access = access
        self._manager = manager
        self._pool = pool
        self._ready: bool | None = None

    async def refresh(self) -> None:
        if self._ready is None:
            await self.set(WORKER_SERVICE, _Response.SERVING)
        if (ready := self._pool.ready) != self._ready:
            self._ready = ready
            await self.set(CLIENT_SERVICE, _Response.SERVING if ready else _Response.NOT_SERVING)

    async def keep_fresh(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL_S)
            await self.refresh()

    async def Check(self, request: health_pb2.HealthCheckRequest, context: Context) -> _Response:
        if (model := _model_in(request)) is not None:
            return self._model_status(model, context) or _Response()
        await self.refresh()
        status: _Response = await super().Check(request, context)
        return status

    async def Watch(self, request: health_pb2.HealthCheckRequest, context: Context) -> None:
        if (model := _model_in(request)) is None:
            await self.refresh()
            await super().Watch(request, context)
            return
        sent = None
        while status := self._model_status(model, context):
            if status != sent:
                await context.write(sent := status)
            await asyncio.sleep(_INTERVAL_S)

    def _model_status(self, name: str, context: Context) -> _Response | None:
        """None if the caller's key is refused, which sets the call's status."""
        try:
            self._access.admit("Check", bearer_key(context))
        except Refusal as refused:
            set_status(context, refused.status)
            return None
        named = (m for m in self._manager.models if name in ("", m.name, *m.aliases))
        ready = not self._manager.stopping and any(model.core.ready for model in named)
        return _Response(status=_Response.SERVING if ready else _Response.NOT_SERVING)


def _model_in(request: health_pb2.HealthCheckRequest) -> str | None:
    service, slash, model = request.service.partition("/")
    return model if slash and service == CLIENT_SERVICE else None
