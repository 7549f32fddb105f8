"""The port on which a worker serves its KV."""

import socket

import grpc

from baton.net.channels import SERVER_OPTIONS, join_address
from baton.net.listening import listen_grpc
from baton.net.tls import Certificates
from worker_runtime.transfer.service import KvService


class KvServer:
    """Binds when it is made, so that a taken port shows before a long load."""

    def __init__(
        self,
        host: str,
        port: int,
        advertise: str | None,
        certificates: Certificates | None = None,
        require_client_cert: bool = False,
    ) -> None:
        self.certificates = certificates
        self._server = grpc.aio.server(options=SERVER_OPTIONS)
        port = listen_grpc(
            self._server, host, port, certificates, require_client_cert, "--kv-port", "--kv-host"
        )
        self.address = advertised_address(host, port, advertise)

    async def start(self, service: KvService) -> None:
        handler = grpc.method_handlers_generic_handler("baton.v1.KvService", service.handlers())
        self._server.add_generic_rpc_handlers([handler])
        await self._server.start()

    async def stop(self) -> None:
        await self._server.stop(None)


def advertised_address(host: str, port: int, advertise: str | None) -> str:
    if not advertise:
        return join_address(socket.gethostname() if host in ("0.0.0.0", "::") else host, port)
    has_port = advertise.count(":") == 1 or "]:" in advertise
    return advertise if has_port else join_address(advertise.strip("[]"), port)
