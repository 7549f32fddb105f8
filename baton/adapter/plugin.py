"""The link to Baton's plug-in inside vLLM, which evicts a request while its stream stays open."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from baton.adapter.dialects.base import COMPLETIONS, Dialect
from baton.adapter.http.errors import AuthError, RequestRejected, ServerError, parsing_reply
from baton.adapter.http.sse import EventReader, error_in
from baton.net.pairing import LEASE_S, Answer, Control

log = logging.getLogger(__name__)

RENEW_S = LEASE_S / 3
RETRY_S = 0.5


class Plugin:
    """A change is not waited for. At worst, a request waits inside vLLM until it has arrived."""

    def __init__(self, dialect: Dialect, worker_key: Callable[[], str | None]) -> None:
        self._dialect, self._worker_key = dialect, worker_key
        self._session, self._serials = secrets.token_hex(8), count()
        self._evicted: set[str] = set()
        self._changed = asyncio.Event()

    async def pair(self) -> int | None:
        """Returns how many sequences vLLM runs at once, or None. Raises ServerError."""
        try:
            return await self._tell()
        except (AuthError, RequestRejected) as error:  # the latter from an older plug-in
            log.warning("cannot pause requests inside the server (%s)", error)
            return None

    def tag(self, attempt: int) -> str:
        return f"{self._session}-{attempt:x}"

    def evict(self, tag: str) -> None:
        self._evicted.add(tag)
        self._changed.set()

    def resume(self, tag: str) -> None:
        self._evicted.discard(tag)
        self._changed.set()

    def forget(self, tag: str) -> None:
        """Its stream is closing. The plug-in is told later, or it might run it for a step."""
        self._evicted.discard(tag)

    async def keep_paired(self, on_lost: Callable[[str], None]) -> None:
        """Sends each change at once, without waiting for the answer to the last."""
        async with asyncio.TaskGroup() as sending:
            while True:
                self._changed.clear()
                sending.create_task(self._send(on_lost))
                with suppress(TimeoutError):
                    async with asyncio.timeout(RENEW_S):
                        await self._changed.wait()

    async def _send(self, on_lost: Callable[[str], None]) -> None:
        try:
            if await self._tell() is None:
                on_lost("it no longer has Baton's plug-in")
        except (AuthError, RequestRejected) as error:
            on_lost(str(error))
        except ServerError as error:  # the health checks tell whether the server is down
            log.debug("could not reach the plug-in: %s", error)
            await asyncio.sleep(RETRY_S)
            self._changed.set()

    async def _tell(self) -> int | None:
        """None if no plug-in answers. Raises ServerError, and AuthError if it refuses."""
        control = Control(self._session, next(self._serials), sorted(self._evicted))
        body = {
            "model": self._dialect.model,
            "prompt": "Hi",
            "max_tokens": 1,
            "stream": True,  # so that the answer is no failed request in vLLM's log and metrics
            "vllm_xargs": control.to_xargs(self._worker_key()),
        }
        data = await self._dialect.server.fetch(COMPLETIONS, body)
        with parsing_reply():
            failed = next((each for each in EventReader().feed(data) if "error" in each), None)
            answer = failed and Answer.parse(failed["error"]["message"])
        if failed and not answer and (error := error_in(failed)):
            raise error
        if answer and answer.refusal:
            raise AuthError(f"the plug-in refuses the request to pair, as {answer.refusal}")
        return answer.max_sequences if answer else None
