"""What a scheduler serves while another leads.

It does not listen for gRPC. So a peer that tries each address of a name ends up at the leader.
"""

import ssl
from contextlib import AbstractAsyncContextManager

from aiohttp import web
from aiohttp.typedefs import Handler

from baton.config.settings import SettingError
from baton.errors import StartupError
from baton.net.http import healthz, serve_http
from baton.net.tls import Certificates
from baton.telemetry.exporters import create_exporter
from scheduler_svc.core.scheduler import check_plugins
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.server.auth.keyring import Keyring
from scheduler_svc.server.observability.recorder import TraceRecorder
from scheduler_svc.server.settings import ServerSettings

_HAND_OVER_S = 0.1  # for a probe that is under way when the port is needed
_CLOSE_S = 1.0
_METRICS = """\
# HELP baton_standby 1 on a scheduler that waits for the lease.
# TYPE baton_standby gauge
baton_standby 1
"""


def check_startup(settings: ServerSettings, core: CoreSettings) -> ssl.SSLContext | None:
    """Raises StartupError now, and not when the leader has died. Returns what HTTPS needs."""
    settings.check_exposure(settings.host, "--host")
    for signal in ("traces", "metrics"):  # which logs a variable that cannot be used
        if exporter := create_exporter(signal):
            exporter.shutdown()
    if settings.record_trace:
        TraceRecorder(settings.record_trace).close(_CLOSE_S)
    try:
        check_plugins(core)
        Keyring(settings)
        return Certificates(tls).for_https() if (tls := settings.tls_files()) else None
    except SettingError as error:
        raise StartupError(str(error)) from None


def standing_by(
    settings: ServerSettings, https: ssl.SSLContext | None
) -> AbstractAsyncContextManager[object]:
    """Answers probes and scrapes inside the block. Raises StartupError."""
    app = web.Application()
    app.router.add_get("/healthz", healthz)
    app.router.add_get("/readyz", _respond(503, "standing by\n"))
    app.router.add_get("/metrics", _respond(200, _METRICS))
    return serve_http(app, settings.host, settings.http_port, https, grace_s=_HAND_OVER_S)


def _respond(status: int, text: str) -> Handler:
    async def handle(_: web.Request) -> web.Response:
        return web.Response(status=status, text=text)

    return handle
