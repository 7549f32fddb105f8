"""Bounds the open requests and the memory that their bodies take."""

import asyncio

from aiohttp import web
from aiohttp.http import HttpProcessingError

from baton.client import RequestOptions
from baton.gateway.http.context import BaseContext, RequestContext
from baton.gateway.http.errors import ApiError
from baton.gateway.settings import ApiSettings

MAX_RESERVED_BYTES = 512 * 2**20
CHOICE_BYTES = 4096  # an allowance for the objects of a request, however short it is
BODY_TIMEOUT_S = 60.0


class RequestLimiter:
    def __init__(self, settings: ApiSettings) -> None:
        self.idle = asyncio.Event()
        self.idle.set()
        self._settings = settings
        self._max_body_bytes = settings.max_body_mib * 2**20
        self._open: set[BaseContext] = set()
        self._detached: set[BaseContext] = set()
        self._reserved_bytes = 0

    def add(self, context: BaseContext) -> None:
        """One with no connection takes no caller's place, and a drain does not wait for it."""
        if not isinstance(context, RequestContext):
            self._detached.add(context)
            return
        if len(self._open) >= (most := self._settings.max_open_requests):
            raise _busy(f"the gateway is at its --max-open-requests of {most:,}")
        self._open.add(context)
        self.idle.clear()

    def remove(self, context: BaseContext) -> None:
        self._open.discard(context)
        self._detached.discard(context)
        self._reserved_bytes -= context.reserved_bytes
        if not self._open:
            self.idle.set()

    def count_open(self) -> int:
        return len(self._open) + len(self._detached)

    async def read_body(self, context: RequestContext) -> list[bytes]:
        """In the pieces that it came in, since joining a big one would hold up the loop."""
        self._check_size(context.request.content_length or 0, "the body")
        pieces = []
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                async for piece in context.request.content.iter_any():
                    self._check_size(context.reserved_bytes + len(piece), "the body")
                    self._reserve(context, len(piece))
                    pieces.append(piece)
        except TimeoutError:
            message = f"the body did not arrive within {BODY_TIMEOUT_S:g} s"
            raise ApiError(408, "body_timeout", message) from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise ApiError(400, "invalid_body", "the body is not encoded as it says") from None
        context.body_bytes = context.reserved_bytes
        return pieces

    def take_body(self, context: BaseContext, body: bytes) -> list[bytes]:
        """Like `read_body`, for one that is at hand."""
        self._check_size(len(body), "the body")
        self._reserve(context, len(body))
        context.body_bytes = len(body)
        return [body]

    def take_history(self, context: BaseContext, history: bytes) -> None:
        """Stored turns count as if they were in the body."""
        self._check_size(context.body_bytes + len(history), "the body, with its earlier turns,")
        self._reserve(context, len(history))
        context.body_bytes += len(history)

    def reserve_choices(
        self, context: BaseContext, prompts: int, n: int, options: RequestOptions
    ) -> None:
        """Each choice is a request, with its own copy of its prompt and of the options."""
        more_prompts, more_choices = prompts - 1, prompts * n - 1
        shared = options.values() if more_prompts else ()
        shared_bytes = sum(len(str(value)) for value in shared if value)
        size_bytes = (context.body_bytes + shared_bytes * more_prompts) * n
        self._check_size(size_bytes, f"the body, written out for {more_choices + 1:,} choices,")
        self._reserve(context, size_bytes - context.reserved_bytes + more_choices * CHOICE_BYTES)

    def _reserve(self, context: BaseContext, more_bytes: int) -> None:
        if self._reserved_bytes + more_bytes > MAX_RESERVED_BYTES:
            raise _busy(f"the gateway's open requests take {MAX_RESERVED_BYTES // 2**20:,} MiB")
        context.reserved_bytes += more_bytes
        self._reserved_bytes += more_bytes

    def _check_size(self, size_bytes: int, what: str) -> None:
        if size_bytes > self._max_body_bytes:
            message = f"{what} is over the --max-body-mib of {self._settings.max_body_mib}"
            raise ApiError(413, "request_too_large", f"{message}; send less")


def _busy(cause: str) -> ApiError:
    return ApiError(429, "rate_limit_exceeded", f"{cause}; retry later")
