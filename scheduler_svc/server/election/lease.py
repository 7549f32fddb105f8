"""One Lease object, read and written through the Kubernetes API."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from http import HTTPStatus
from typing import NamedTuple

import yaml

from baton.errors import StartupError
from baton.net.protocol import printable
from baton.net.proxy import must_bypass_proxy
from scheduler_svc.server.election.settings import LeaseSettings

try:
    from kubernetes_asyncio import client, config
    from kubernetes_asyncio.config.kube_config import KubeConfigLoader
except ModuleNotFoundError:
    raise StartupError("--lease needs an extra: pip install '.[kubernetes]'") from None

# A call that hangs must leave a leader time for others.
_CALLS_PER_DURATION = 4


class LeaseError(Exception):
    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(printable(cause))
        self.status = status


class LeaseRecord(NamedTuple):
    """The lease at one moment. `stored` is None if there is no such object."""

    stored: client.V1Lease | None = None
    version: str = ""
    holder: str = ""
    duration_s: int = 0


class Lease:
    """Its methods raise LeaseError."""

    def __init__(self, api: client.ApiClient, path: str, duration_s: int) -> None:
        self.path = path
        self.duration_s = duration_s
        self._namespace, _, self._name = path.partition("/")
        self._api = client.CoordinationV1Api(api)

    async def read(self) -> LeaseRecord:
        try:
            return await self._call(self._api.read_namespaced_lease(self._name, self._namespace))
        except LeaseError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return LeaseRecord()
            raise

    async def write(self, last: LeaseRecord, holder: str) -> bool:
        """False: it has changed since `last` was read. An empty `holder` frees it."""
        metadata = last.stored.metadata if last.stored else client.V1ObjectMeta(name=self._name)
        body = client.V1Lease(metadata=metadata, spec=self._next_spec(last, holder))
        try:
            await self._call(
                self._api.replace_namespaced_lease(self._name, self._namespace, body)
                if last.stored
                else self._api.create_namespaced_lease(self._namespace, body)
            )
        except LeaseError as error:
            if error.status == HTTPStatus.CONFLICT:
                return False
            raise
        return True

    def _next_spec(self, last: LeaseRecord, holder: str) -> client.V1LeaseSpec:
        """The times and the count are for people. No scheduler reads another's clock."""
        old = (last.stored and last.stored.spec) or client.V1LeaseSpec()
        now = datetime.now(UTC)
        # The API wants six decimals, and the library writes none for a whole second.
        now = now.replace(microsecond=now.microsecond or 1)
        taken_over = bool(last.stored and holder and holder != last.holder)
        return client.V1LeaseSpec(
            holder_identity=holder,
            lease_duration_seconds=self.duration_s,
            acquire_time=old.acquire_time if holder == last.holder else now,
            renew_time=now,
            lease_transitions=(old.lease_transitions or 0) + taken_over,
        )

    async def _call(self, call: Awaitable[client.V1Lease]) -> LeaseRecord:
        timeout_s = self.duration_s / _CALLS_PER_DURATION
        try:
            async with asyncio.timeout(timeout_s):
                stored = await call
            spec, version = stored.spec or client.V1LeaseSpec(), stored.metadata.resource_version
        except client.ApiException as error:
            raise LeaseError(_explain(error), error.status) from None
        except TimeoutError:
            raise LeaseError(f"the API server did not answer within {timeout_s:g} s") from None
        except Exception as error:  # of the network, of a token's file, or of an odd answer
            raise LeaseError(f"{type(error).__name__}: {error}") from None
        holder, duration_s = spec.holder_identity or "", spec.lease_duration_seconds or 0
        return LeaseRecord(stored, version, holder, duration_s)


def _explain(error: client.ApiException) -> str:
    try:
        return str(json.loads(error.body or "")["message"])
    except (ValueError, KeyError, TypeError):
        return f"the API server answered {error.status} {error.reason}"


@asynccontextmanager
async def open_lease(settings: LeaseSettings) -> AsyncIterator[Lease]:
    """Raises StartupError."""
    assert settings.lease
    try:
        configuration = await _configuration(settings)
        configuration.trust_env = not must_bypass_proxy(configuration.host or "")
        api = client.ApiClient(configuration)
    except Exception as error:  # the library checks little, and then fails in any way
        origin = f"--kubeconfig {settings.kubeconfig}" if settings.kubeconfig else "--in-cluster"
        raise StartupError(f"cannot use {origin}: {printable(_fault(error))}") from None
    async with api:
        yield Lease(api, settings.lease, settings.lease_duration_s)


async def _configuration(settings: LeaseSettings) -> client.Configuration:
    found = client.Configuration(host="")  # its default is localhost
    if settings.kubeconfig is None:
        config.load_incluster_config(found)
        return found
    # The library's own reader passes over a missing file, and takes only the locale's encoding.
    path = settings.kubeconfig.expanduser()
    contents = yaml.safe_load(await asyncio.to_thread(path.read_bytes))
    await KubeConfigLoader(contents, config_base_path=str(path.parent)).load_and_set(found)
    if not found.host:
        raise config.ConfigException("its cluster has no server")
    return found


def _fault(error: Exception) -> str:
    if isinstance(error, OSError):
        return error.strerror or type(error).__name__
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        # Not str(error), which quotes the line, and the line may hold a token.
        return f"line {error.problem_mark.line + 1} is not valid YAML"
    if isinstance(error, config.ConfigException):
        return str(error)
    return "it is not a kubeconfig"
