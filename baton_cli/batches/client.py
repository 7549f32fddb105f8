"""Calls the Files and Batches APIs of a gateway."""

import contextlib
import json
import ssl
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

import aiohttp
import typer

from baton.config.settings import SettingError, Settings, option
from baton.net.keys import read_key, secret_option
from baton.net.protocol import is_name

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=120)
_UPLOAD_LIFETIME_S = 2 * 86_400  # in case the command is not there to delete it


@dataclass(frozen=True, kw_only=True)
class GatewayConnectionSettings(Settings):
    """Which gateway to call."""

    gateway: str = option("http://127.0.0.1:8000", "URL of a gateway, or of `baton up`.")
    https_ca: Path | None = option(None, "PEM file of the authority to trust for an https URL.")
    api_key: str | None = secret_option("The key to present, if the scheduler asks for one.")
    api_key_file: Path | None = option(None, "A file that holds that key.")
    tenant: str | None = option(None, "The tenant, unless the key decides that.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.api_url()
        if not is_name(self.tenant or ""):
            raise SettingError("--tenant must be a short name of printable characters")

    def api_url(self) -> str:
        """It may be given as HOST:PORT, and with /v1 as the openai package takes it."""
        given = self.gateway.rstrip("/").removesuffix("/v1")
        with contextlib.suppress(ValueError):
            url = urlsplit(given if "://" in given else f"http://{given}")
            has_host = url.hostname and url.port != 0 and url.username is None
            if url.scheme in ("http", "https") and has_host:
                return f"{url.scheme}://{url.netloc}{url.path}/v1"
        raise SettingError("--gateway must be a URL such as http://127.0.0.1:8000")


class GatewayError(typer.TyperException):
    def __init__(self, message: str, is_temporary: bool) -> None:
        super().__init__(message)
        self.is_temporary = is_temporary


class GatewayClient:
    """Its methods raise GatewayError."""

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, url

    async def upload(self, file: IO[bytes], name: str) -> str:
        """Returns its id."""
        expiry = {"expires_after[anchor]": "created_at"}
        expiry["expires_after[seconds]"] = str(_UPLOAD_LIFETIME_S)
        form = aiohttp.FormData({"purpose": "batch"} | expiry, quote_fields=False)
        form.add_field("file", file, filename=name)
        return str((await self.call("POST", "files", data=form))["id"])

    async def download(self, file_id: str, file: IO[bytes]) -> None:
        async with self._request("GET", f"files/{file_id}/content") as response:
            async for chunk in response.content.iter_any():
                file.write(chunk)

    async def call(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        async with self._request(method, path, **options) as response:
            if "object" not in (found := _object(await response.read())):
                raise GatewayError(f"{self._url} does not answer as a gateway does", False)
            return found

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, path: str, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(method, f"{self._url}/{path}", **options) as response:
                if response.status >= 400:
                    raise self._refusal(response.status, await response.read())
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = str(error) or "it timed out"
            raise GatewayError(f"no answer from the --gateway {self._url}: {cause}", True) from None

    def _refusal(self, status: int, body: bytes) -> GatewayError:
        error = _object(body).get("error")
        message = error.get("message") if isinstance(error, dict) else None
        if status == 401:
            message = "the API key is missing or unknown; give it with --api-key-file"
        is_temporary = status == 429 or status >= 500
        return GatewayError(str(message or f"{self._url} answered {status}"), is_temporary)


@contextlib.asynccontextmanager
async def connect(settings: GatewayConnectionSettings) -> AsyncIterator[GatewayClient]:
    key = read_key(settings.api_key or None, settings.api_key_file, "--api-key")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    headers |= {"X-Baton-Tenant": settings.tenant} if settings.tenant else {}
    try:
        tls = ssl.create_default_context(cafile=settings.https_ca)
    except OSError as error:
        raise SettingError(f"cannot use --https-ca: {error.strerror}") from None
    connector = aiohttp.TCPConnector(ssl=tls)
    async with aiohttp.ClientSession(
        connector=connector, headers=headers, timeout=_TIMEOUT
    ) as made:
        yield GatewayClient(made, settings.api_url())


def _object(body: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(found := json.loads(body), dict):
            return found
    return {}
