"""Certificates and keys for tests, and a scheduler in the test's process that reloads a file."""

import asyncio
import contextlib
import hashlib
from pathlib import Path

import trustme
import yaml

from baton.client import AsyncClient, BatonError, Tls
from baton.config.parsing import ConfigFile
from baton.net.keys import bearer
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.server.app import running
from scheduler_svc.server.settings import ServerSettings, Source
from tests.support.fakes.echo_worker import EchoWorker
from tests.support.rigs.server_rig import Rig

ACME, GLOBEX, WORKER, OPERATOR = (f"sk-{n}-5e1f7c" for n in ("acme", "globex", "worker", "op"))
KEYS = {
    "worker_key": WORKER,
    "operator_key": OPERATOR,
    "api_keys": [
        {"key": ACME, "tenant": "acme", "most_urgent_priority": -5},
        {
            "key_sha256": hashlib.sha256(GLOBEX.encode()).hexdigest(),
            "tenant": "globex",
            "most_urgent_priority": 10,
        },
    ],
}


class Authority:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        self.ca = self.folder / "ca.pem"
        self._authority = trustme.CA()
        self._authority.cert_pem.write_to_path(self.ca)

    def issue(self, stem="node", name="127.0.0.1", **options) -> Tls:
        issued = self._authority.issue_cert(name, **options)
        cert, key = self.folder / f"{stem}.pem", self.folder / f"{stem}.key"
        issued.cert_chain_pems[0].write_to_path(cert)
        issued.private_key_pem.write_to_path(key)
        return Tls(ca=self.ca, cert=cert, key=key)


def tls_flags(tls: Tls) -> dict[str, str]:
    return {f"tls_{name}": str(value) for name, value in vars(tls).items() if value}


def point(link: Path, target: Path):
    """Swaps a symbolic link in one step, as Kubernetes does."""
    fresh = link.with_name("fresh")
    fresh.symlink_to(target)
    fresh.replace(link)


async def outcome(awaitable) -> str:
    try:
        await awaitable
    except BatonError as error:
        return str(error)
    return "OK"


class _Presenting:
    """A channel on which Attach presents a key."""

    def __init__(self, channel, key):
        self._channel, self._metadata = channel, bearer(key)

    def stream_stream(self, *arguments, **options):
        method = self._channel.stream_stream(*arguments, **options)
        return lambda: method(metadata=self._metadata)


class SecuredRig(Rig):
    def __init__(self, ports, path, reload):
        self.worker_key = WORKER  # for the workers that attach from now on
        super().__init__(*ports)
        self.path, self.reload = path, reload
        self._clients = []

    def attach(self, greeting, **behaviour):
        return EchoWorker(_Presenting(self.channel(), self.worker_key), greeting, **behaviour)

    def client(self, key=None, **options) -> AsyncClient:
        self._clients.append(AsyncClient(f"127.0.0.1:{self.port}", api_key=key, **options))
        return self._clients[-1]

    def rewrite(self, **values):
        _write(self.path, values)
        self.reload.set()

    async def requests(self) -> dict:
        (model,) = (await self.client(OPERATOR).cluster(100)).models
        return {(request.tenant, request.request_id): request for request in model.requests}

    async def close(self):
        for client in self._clients:
            await client.close()
        await super().close()


def _write(path, values):
    usual = {"port": 0, "http_port": 0, "worker_timeout_s": 60, "stall_timeout_s": 60}
    path.write_text(yaml.safe_dump(usual | values))


@contextlib.asynccontextmanager
async def configured(folder, **values):
    """Takes the keys of the YAML file."""
    path, reload, crashes = folder / "baton.yaml", asyncio.Event(), []
    _write(path, values)

    def read():
        file = ConfigFile(path)
        return file.load(ServerSettings), file.load(CoreSettings)

    async with running(*read(), crashes.append, Source(path, read), reload) as ports:
        rig = SecuredRig(ports, path, reload)
        try:
            yield rig
        finally:
            await rig.close()
    assert not crashes
