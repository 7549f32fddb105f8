"""WorkerService: the handshake, and then the two directions of a worker's stream."""

import asyncio
import logging
from collections.abc import AsyncIterator
from copy import copy
from functools import partial
from itertools import count
from time import time_ns

from grpc import StatusCode

from baton.net.protocol import printable
from baton.text import Codec
from baton.threads import off_loop
from baton.v1 import worker_pb2
from scheduler_svc.core.messages import ProtocolViolation
from scheduler_svc.server.auth.access import Access
from scheduler_svc.server.errors import Refusal, Status, invalid, refusal
from scheduler_svc.server.limits import HANDSHAKE_TIMEOUT_S
from scheduler_svc.server.requests.vocabulary import Vocabulary
from scheduler_svc.server.rpc.handlers import Context, bearer_key, read, set_status, write
from scheduler_svc.server.workers.connection import WorkerConnection
from scheduler_svc.server.workers.hello import load_codec, worker_spec
from scheduler_svc.server.workers.pool import WorkerPool

log = logging.getLogger(__name__)

_CLOSED = Status(StatusCode.OK, "its stream ended")


class WorkerService:
    def __init__(self, pool: WorkerPool, access: Access) -> None:
        self._access = access
        self._keys: dict[WorkerConnection, str] = {}
        self._pool = pool
        self._epochs = count(time_ns())

    def drop_revoked(self) -> None:
        """Disconnects each worker whose key is no longer good, or it would still get prompts."""
        for connection in self._keys:
            self._check_key(connection)

    async def Attach(self, _: AsyncIterator[bytes], context: Context) -> None:
        try:
            connection = await self._handshake(context)
        except Refusal as refused:
            if refused.status.code is not StatusCode.UNAVAILABLE:
                log.warning("refused a worker: %s", printable(refused.status.message))
            raise
        tasks = [asyncio.create_task(run(connection, context)) for run in (self._read, self._write)]
        self._keys[connection] = bearer_key(context)
        try:
            self._check_key(connection)  # it may have been revoked during the handshake
            await connection.closed.wait()
        finally:
            del self._keys[connection]
            self._pool.leave(connection, _CLOSED)
            for task in tasks:
                task.cancel()
        set_status(context, connection.status or _CLOSED)

    def _check_key(self, connection: WorkerConnection) -> None:
        try:
            self._access.admit("Attach", self._keys[connection])
        except Refusal as refused:
            connection.close(refused.status)

    async def _handshake(self, context: Context) -> WorkerConnection:
        hello = (await _expect("hello", context)).hello
        spec, epoch, model = worker_spec(hello), next(self._epochs), hello.model
        codec, tokenizer = await self._tokenizer(model.tokenizer_digest, context)
        vocabulary = Vocabulary(
            model.vocab_size,
            model.context_tokens,
            frozenset(model.eos_token_ids),
            model.tokenizer_digest,
            codec,
            copy(model.sampling_defaults),  # or it would keep the whole Hello alive
            tokenizer,
        )
        # Joining takes a name from its holder, which a key revoked meanwhile must not do.
        self._access.admit("Attach", bearer_key(context))
        return await self._pool.join(hello, epoch, spec, vocabulary)

    async def _tokenizer(self, digest: str, context: Context) -> tuple[Codec | None, bytes]:
        """Loaded, and as it is passed on to front ends."""
        if not digest:
            return None, b""
        if known := self._pool.with_tokenizer(digest):
            return known.codec, known.tokenizer
        wanted = worker_pb2.AttachResponse(tokenizer_wanted=worker_pb2.TokenizerWanted())
        await write(context, wanted)
        message = (await _expect("tokenizer", context)).tokenizer
        return await off_loop(partial(load_codec, message, digest)), message.SerializeToString()

    async def _read(self, connection: WorkerConnection, context: Context) -> None:
        status = _CLOSED
        try:
            while (message := await read(context, worker_pb2.AttachRequest)) is not None:
                connection.silent_checks = 0
                match message.WhichOneof("message"):
                    case "report":
                        connection.report(message.report)
                    case "leaving":
                        self._pool.drain(connection)
                    case other:
                        raise invalid(f"expected report or leaving after Welcome, not {other}")
        except Refusal as refused:
            status = refused.status
        except ProtocolViolation as violation:
            status = Status(StatusCode.INVALID_ARGUMENT, str(violation))
        except Exception:
            log.exception("could not apply a report of worker %s", connection.name)
            status = Status(StatusCode.INTERNAL, "the scheduler could not apply a report")
        connection.close(status)

    async def _write(self, connection: WorkerConnection, context: Context) -> None:
        while await write(context, await connection.next_message()):
            pass
        connection.close(_CLOSED)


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
