"""The HTTP port of `baton up`: a gateway in this process, off the scheduler's event loop."""

import asyncio
import contextlib
import importlib
from collections.abc import AsyncIterator

from baton.gateway import ApiSettings, GatewaySettings
from baton.interpreter import tune_interpreter
from baton.net.channels import join_address
from baton_cli.local import machine
from baton_cli.local.cluster import LocalCluster
from scheduler_svc.server.settings import ServerSettings


class LocalGateway:
    """Serves the OpenAI API on `server.http_port`, and passes the probes on to the scheduler."""

    def __init__(self, cluster: LocalCluster, server: ServerSettings, api: ApiSettings) -> None:
        port = machine.reserve_port(server.host, server.http_port, "--http-port")
        self.address = join_address(machine.reachable(server.host), port)
        self.url = f"{'https' if server.tls_cert else 'http'}://{self.address}"
        self._settings = GatewaySettings(
            scheduler=cluster.address,
            host=server.host,
            http_port=port,
            insecure=server.insecure,
            https_cert=server.tls_cert,
            https_key=server.tls_key,
            tls_ca=server.tls_ca,
            tls_cert=server.tls_cert,
            tls_key=server.tls_key,
            tls_server_name=server.tls_server_name,
        )
        # HTTPS asks for no client certificate, so it must not be a way round one.
        self._needs_keys = server.tls_require_client_cert and not server.insecure
        self._scheduler_url = cluster.http_url
        self._api = api

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        # On a thread, so that the children start meanwhile.
        await asyncio.to_thread(importlib.import_module, "baton.gateway.app")
        from baton.gateway.app import running

        async with running(
            self._settings,
            self._api,
            needs_keys=self._needs_keys,
            scheduler_url=self._scheduler_url,
        ):
            tune_interpreter()
            yield
