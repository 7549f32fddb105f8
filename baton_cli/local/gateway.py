"""The HTTP port of `baton up`: a gateway in this process, off the scheduler's event loop."""

import asyncio
import contextlib
import importlib
import secrets
from collections.abc import AsyncIterator
from dataclasses import replace

from baton.gateway import ApiSettings, GatewaySettings
from baton.interpreter import tune_interpreter
from baton.net.channels import join_address
from baton_cli.local import machine
from baton_cli.local.cluster import LocalCluster
from scheduler_svc.server.settings import ServerSettings


def with_usage_key(server: ServerSettings) -> ServerSettings:
    """A scheduler that has keys tells its usage only to a gateway that has one."""
    if not server.has_keys or server.usage_key is not None or server.usage_key_file:
        return server
    return replace(server, usage_key=secrets.token_urlsafe(32))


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
            usage_key=server.usage_key,
            usage_key_file=server.usage_key_file,
        )
        # The default database is named for an address that the cluster will have next time too.
        self._known_as = self.address if server.http_port and not server.port else cluster.address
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
            known_as=[self._known_as],
        ):
            tune_interpreter()
            yield
