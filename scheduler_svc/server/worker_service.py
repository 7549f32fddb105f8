"""WorkerService: the handshake, and then the two directions of a worker's stream."""

import asyncio
import logging
from collections.abc import AsyncIterator
from copy import copy
from functools import partial
from itertools import count
from time import time_ns

from grpc import StatusCode

from baton.text import Codec
from baton.v1 import worker_pb2
from scheduler_svc.core.messages import ProtocolViolation
from scheduler_svc.server import hello as hellos
from scheduler_svc.server.access import Access, key_of
from scheduler_svc.server.errors import Context, Ending, Refusal, invalid, printable, refusal
from scheduler_svc.server.fleet import Fleet
from scheduler_svc.server.limits import HANDSHAKE_TIMEOUT_S
from scheduler_svc.server.link import Link
from scheduler_svc.server.rpc import read, write
from scheduler_svc.server.threads import off_loop
from scheduler_svc.server.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_CLOSED = Ending(StatusCode.OK, "its stream ended")


class WorkerService:
    def __init__(self, fleet: Fleet, access: Access) -> None:
        self._access = access
        self._keys: dict[Link, str] = {}
        self._fleet = fleet
        self._epochs = count(time_ns())

    def drop_revoked(self) -> None:
        """Disconnects each worker whose key is no longer good, or it would still get prompts."""
        for link in self._keys:
            self._check_key(link)

    async def Attach(self, _: AsyncIterator[bytes], context: Context) -> None:
        try:
            link = await self._shake_hands(context)
        except Refusal as refused:
            if refused.ending.code is not StatusCode.UNAVAILABLE:
                log.warning("refused a worker: %s", printable(refused.ending.message))
            raise
        tasks = [asyncio.create_task(work(link, context)) for work in (self._read, self._write)]
        self._keys[link] = key_of(context)
        try:
            self._check_key(link)  # it may have been revoked during the handshake
            await link.closed.wait()
        finally:
            del self._keys[link]
            self._fleet.leave(link, _CLOSED)
            for task in tasks:
                task.cancel()
        (link.ending or _CLOSED).set_on(context)

    def _check_key(self, link: Link) -> None:
        try:
            self._access.admit("Attach", self._keys[link])
        except Refusal as refused:
            link.close(refused.ending)

    async def _shake_hands(self, context: Context) -> Link:
        hello = (await _expect("hello", context)).hello
        spec, epoch, model = hellos.worker_spec(hello), next(self._epochs), hello.model
        vocabulary = Vocabulary(
            model.vocab_size,
            model.context_tokens,
            frozenset(model.eos_token_ids),
            model.tokenizer_digest,
            await self._codec(model.tokenizer_digest, context) if model.tokenizer_digest else None,
            copy(model.sampling_defaults),  # or it would keep the whole Hello alive
        )
        # Joining takes a name from its holder, which a key revoked meanwhile must not do.
        self._access.admit("Attach", key_of(context))
        return await self._fleet.join(hello, epoch, spec, vocabulary)

    async def _codec(self, digest: str, context: Context) -> Codec:
        if codec := self._fleet.known_codec(digest):
            return codec
        wanted = worker_pb2.AttachResponse(tokenizer_wanted=worker_pb2.TokenizerWanted())
        await write(context, wanted)
        message = (await _expect("tokenizer", context)).tokenizer
        return await off_loop(partial(hellos.load_codec, message, digest))

    async def _read(self, link: Link, context: Context) -> None:
        ending = _CLOSED
        try:
            while (message := await read(context, worker_pb2.AttachRequest)) is not None:
                link.silent_checks = 0
                match message.WhichOneof("message"):
                    case "report":
                        link.report(message.report)
                    case "leaving":
                        self._fleet.drain(link)
                    case other:
                        raise invalid(f"expected report or leaving after Welcome, not {other}")
        except Refusal as refused:
            ending = refused.ending
        except ProtocolViolation as violation:
            ending = Ending(StatusCode.INVALID_ARGUMENT, str(violation))
        except Exception:
            log.exception("could not apply a report of worker %s", link.name)
            ending = Ending(StatusCode.INTERNAL, "the scheduler could not apply a report")
        link.close(ending)

    async def _write(self, link: Link, context: Context) -> None:
        while await write(context, await link.next_message()):
            pass
        link.close(_CLOSED)


async def _expect(field: str, context: Context) -> worker_pb2.AttachRequest:
    try:
        async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
            message = await read(context, worker_pb2.AttachRequest)
    except TimeoutError:
        words = f"no {field} came within {HANDSHAKE_TIMEOUT_S} s"
        raise refusal(StatusCode.DEADLINE_EXCEEDED, words) from None
    if message is None:
        raise refusal(StatusCode.UNAVAILABLE, f"the stream ended before its {field}")
    if (found := message.WhichOneof("message")) != field:
        raise invalid(f"expected {field}, not {found}")
    return message
