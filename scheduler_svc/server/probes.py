"""Health and readiness, over HTTP and gRPC."""

from aiohttp import web
from grpc_health.v1 import health, health_pb2

from scheduler_svc.server.errors import Context
from scheduler_svc.server.fleet import Fleet

CLIENT_SERVICE = "baton.v1.SchedulerService"
WORKER_SERVICE = "baton.v1.WorkerService"

_Status = health_pb2.HealthCheckResponse


def http_app(fleet: Fleet) -> web.Application:
    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        if fleet.ready:
            return web.Response(text="ready\n")
        return web.Response(status=503, text="not ready\n")

    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz)])
    return app


class Health(health.aio.HealthServicer):
    """The client service follows /readyz. Workers must reach a scheduler that is not ready."""

    def __init__(self, fleet: Fleet) -> None:
        super().__init__()
        self._fleet = fleet
        self._ready: bool | None = None

    async def refresh(self) -> None:
        if self._ready is None:
            await self.set(WORKER_SERVICE, _Status.SERVING)
        if (ready := self._fleet.ready) != self._ready:
            self._ready = ready
            await self.set(CLIENT_SERVICE, _Status.SERVING if ready else _Status.NOT_SERVING)

    async def Check(self, request: health_pb2.HealthCheckRequest, context: Context) -> _Status:
        await self.refresh()
        status: _Status = await super().Check(request, context)
        return status
