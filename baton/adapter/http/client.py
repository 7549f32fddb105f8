"""HTTP to the server. Whatever goes wrong comes out as a ServerError."""

import asyncio
import json
import os
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager

import aiohttp

from baton.adapter.http.errors import AuthError, ServerError, ServerTimeout, from_status
from baton.adapter.http.sse import EventReader, Json, error_in
from baton.adapter.settings import EngineSettings
from baton.net.keys import bearer, read_key
from baton.net.protocol import EVENT_STREAM
from baton.net.tls import Certificates, Tls
from baton.v1 import common_pb2

MAX_REPLY_BYTES = 64 * 2**20


class Response:
    def __init__(self, response: aiohttp.ClientResponse, on_data: Callable[[], None]) -> None:
        self.status = response.status
        self.is_stream = response.content_type == EVENT_STREAM
        declared = response.headers.get("Content-Type", "")[:256]
        self.content_type = "".join(c for c in declared if " " <= c <= "~")
        self._content = response.content
        self._on_data = on_data

    async def read(self) -> bytes:
        """What has arrived, or b"" at the end."""
        if (data := await self._content.readany()) and self.is_stream:
            self._on_data()
        return data

    async def whole(self) -> common_pb2.Reply:
        body = bytearray()
        while data := await self.read():
            body += data
            if len(body) > MAX_REPLY_BYTES:
                raise ServerError(f"the server's reply is over {MAX_REPLY_BYTES >> 20} MiB")
        return self.reply(bytes(body))

    def reply(self, data: bytes) -> common_pb2.Reply:
        return common_pb2.Reply(status=self.status, content_type=self.content_type, data=data)


class ServerClient:
    def __init__(self, settings: EngineSettings) -> None:
        """Raises SettingError."""
        self.url = settings.base_url
        self.last_data_s = 0.0  # when any stream last had data
        self.open_requests = 0
        self.health_timeout_s = settings.health_timeout_s
        self.silence_timeout_s = settings.silence_timeout_s
        self._settings = settings
        self.reload_credentials()
        self._session = aiohttp.ClientSession(
            # A kept connection may be closed under a request, and holds a thread in llama.cpp.
            # The scheduler limits how many are open.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Accept-Encoding"],
        )

    def reload_credentials(self) -> None:
        """Raises SettingError."""
        settings = self._settings
        key = read_key(settings.server_key, settings.server_key_file, "--server-key")
        self._authorization = dict(bearer(key))
        self._tls = _tls_context(settings) if settings.is_https else True

    async def close(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def open(
        self,
        path: str,
        body: bytes | None,
        silence_s: float | None,
        trace: tuple[str, str] = ("", ""),
    ) -> AsyncIterator[Response]:
        """Leaving the block closes the connection, which is how a server is told to stop."""
        headers = self._authorization | ({"Content-Type": "application/json"} if body else {})
        names = ("traceparent", "tracestate")
        headers |= {name: value for name, value in zip(names, trace, strict=True) if value}
        timeout = aiohttp.ClientTimeout(sock_connect=self.health_timeout_s, sock_read=silence_s)
        self.open_requests += 1
        try:
            # The read timeout starts only once the server has taken the whole body.
            async with asyncio.timeout(silence_s):
                response = await self._session.request(
                    "POST" if body else "GET",
                    self.url + path,
                    data=body,
                    headers=headers,
                    timeout=timeout,
                    ssl=self._tls,
                    allow_redirects=False,
                )
            async with response:
                if response.status == 200 or response.status >= 400:
                    yield Response(response, self._on_data)
                else:
                    raise from_status(response.status, b"", path=path)
        except (aiohttp.ClientError, OSError) as error:
            raise _to_server_error(error) from error
        finally:
            self.open_requests -= 1

    async def fetch(
        self,
        path: str,
        body: Json | None = None,
        timeout_s: float = 0,
        trace: tuple[str, str] = ("", ""),
    ) -> bytes:
        timeout_s = timeout_s or self.health_timeout_s
        data = None if body is None else encode(body)
        async with self.open(path, data, timeout_s, trace) as response:
            reply = await response.whole()
        if reply.status != 200:
            raise from_status(reply.status, reply.data, reply, path)
        return reply.data

    async def json(self, path: str, body: Json | None = None, timeout_s: float = 0) -> Json:
        return dict(json.loads(await self.fetch(path, body, timeout_s)))

    async def events(
        self, path: str, body: Json, trace: tuple[str, str]
    ) -> AsyncGenerator[Json, None]:
        silence_s, reader = self.silence_timeout_s, EventReader()
        async with self.open(path, encode(body), silence_s, trace) as response:
            if response.status != 200:
                reply = await response.whole()
                raise from_status(reply.status, reply.data, reply)
            while data := await response.read():
                for event in reader.feed(data):
                    if error := error_in(event):
                        raise error
                    yield event

    def _on_data(self) -> None:
        self.last_data_s = time.monotonic()


def encode(body: Json) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()


def _tls_context(settings: EngineSettings) -> ssl.SSLContext:
    files = (settings.server_ca, settings.server_client_cert, settings.server_client_key)
    ca, cert, key = (file and file.expanduser() for file in files)
    Certificates(Tls(ca=ca, cert=cert, key=key))  # for its clear errors
    context = ssl.create_default_context(cafile=ca)
    if cert:
        context.load_cert_chain(cert, key)
    return context


def _to_server_error(error: Exception) -> ServerError:
    match error:
        case aiohttp.ClientConnectorCertificateError():
            cause = getattr(error.certificate_error, "verify_message", "it is not valid")
            return AuthError(
                f"the server's certificate is not trusted ({cause}); check --server-ca"
            )
        case aiohttp.ClientSSLError():
            return AuthError("the TLS handshake failed; check that the server speaks https")
        case TimeoutError():
            return ServerTimeout("the server did not answer in time")
        case aiohttp.ClientConnectorError(errno=int(number)) if number > 0:
            return ServerError(f"cannot connect: {os.strerror(number)}")
        case aiohttp.ClientConnectorError():
            return ServerError(f"cannot connect: {error.strerror}")
    return ServerError(f"the connection to the server broke ({type(error).__name__})")
