"""One request, from its arrival to its reply: its ids, its span and its streams."""

import secrets
import time
from collections.abc import Callable
from typing import Any

from aiohttp import web

from baton.client import AsyncClient, AsyncStream, RequestOptions
from baton.client.request import Prompt
from baton.gateway.http.dialect import Dialect
from baton.gateway.http.errors import ApiError, invalid
from baton.gateway.http.sessions import NO_SESSION
from baton.gateway.http.sse import dumps
from baton.telemetry.tracing import Span, Tracing


class BaseContext:
    """By itself, that of a request which has no connection, and so gets its reply whole."""

    def __init__(
        self, tracing: Tracing, dialect: Dialect, name: str, parent: str = "", state: str = ""
    ) -> None:
        """`name` is its span's. `parent` and `state` are those of a W3C trace."""
        self.dialect = dialect
        self.id = dialect.id_prefix + secrets.token_hex(12)
        self.model = ""
        self.session = NO_SESSION
        self.body_bytes = 0
        self.reserved_bytes = 0
        self.has_output = False  # the caller has been sent more than a head and comments
        self.response: web.StreamResponse | None = None  # a streamed one, once it has begun
        self.error_event: Callable[[ApiError], str | None] = lambda _: None  # a serializer's
        self._streams: list[AsyncStream] = []
        self._start_s = time.monotonic()
        self._name = name
        self._tracing = tracing
        self._trace = tracing.begin(name, parent, state)
        self._tracestate = state

    def generate(
        self, client: AsyncClient, prompt: Prompt | None, options: RequestOptions
    ) -> AsyncStream:
        """The first has this request's id, and others a number after it. All end with it."""
        request_id = f"{self.id}-{len(self._streams)}" if self._streams else self.id
        options = options | {"request_id": request_id, "traceparent": self._trace.traceparent}
        options["tracestate"] = self._tracestate
        self._streams.append(client.generate(prompt, **options))
        return self._streams[-1]

    def cancel_streams(self) -> None:
        """The next stream then has this request's id again."""
        while self._streams:
            self._streams.pop().cancel()

    @property
    def has_begun(self) -> bool:
        return any(stream.received for stream in self._streams)

    @property
    def trace_id(self) -> str:
        return (self._streams and self._streams[0].trace_id) or self._trace.trace_hex

    def headers(self) -> dict[str, str]:
        headers = self.dialect.id_headers(self.id) | {"X-Trace-Id": self.trace_id}
        if self._streams and (limits := self._streams[-1].rate_limits):
            headers |= self.dialect.rate_limit_headers(limits)
        return headers

    def json(self, value: object, status: int = 200, **headers: str) -> web.Response:
        return web.Response(
            status=status,
            body=dumps(value).encode(),
            content_type="application/json",
            headers=self.headers() | headers,
        )

    def connected(self) -> "RequestContext":
        """For a reply that is streamed."""
        raise invalid("stream", "must be false in a batch")

    async def send_error(self, error: ApiError) -> web.StreamResponse:
        body = self.dialect.error_body(error, self.id, self.trace_id)
        if self.response is None:
            limits = self.dialect.rate_limit_headers(error.rate_limits) if error.rate_limits else {}
            return self.json(body, self.dialect.status(error), **error.headers(), **limits)
        events = self.error_event(error) or self.dialect.error_event(body)
        # The blank line ends any event that a server left half written.
        await self.response.write(f"\n\n{events}".encode())
        return self.response

    def end(self, status: int, error_code: str | None) -> None:
        self.cancel_streams()
        if not self._trace.sampled:
            return
        attributes = self._attributes() | {
            "http.response.status_code": status,
            "gen_ai.response.id": self.id,
            "gen_ai.request.model": self.model,
            "gen_ai.conversation.id": self.session.id,
            "error.type": error_code,
        }
        kept = {name: value for name, value in attributes.items() if value}
        times_s = (self._start_s, time.monotonic())
        span = Span(self._name, self._trace, *times_s, kept, error=error_code, is_server=True)
        self._tracing.export(lambda: [span])

    def _attributes(self) -> dict[str, Any]:
        return {}


class RequestContext(BaseContext):
    """That of an HTTP request."""

    def __init__(self, request: web.Request, tracing: Tracing, dialect: Dialect) -> None:
        self.request = request
        resource = request.match_info.route.resource
        self._route = resource.canonical if resource else ""
        name = f"{request.method} {self._route}" if resource else "HTTP"
        parent = request.headers.get("traceparent", "")
        state = ",".join(request.headers.getall("tracestate", ()))  # W3C lets it be split
        parent, state = (value if value.isascii() else "" for value in (parent, state))
        super().__init__(tracing, dialect, name, parent, state)

    def connected(self) -> "RequestContext":
        return self

    async def start_stream(self, content_type: str, status: int = 200) -> web.StreamResponse:
        """Sends the head of a streamed reply, once. After it, an error can only be an event."""
        if self.response is not None:
            return self.response
        unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        headers = self.headers() | unbuffered | {"Content-Type": content_type}
        self.response = web.StreamResponse(status=status, headers=headers)
        await self.response.prepare(self.request)
        return self.response

    def _attributes(self) -> dict[str, Any]:
        return {"http.request.method": self.request.method, "http.route": self._route}
