"""The worker's KvService, called as another worker would."""

import contextlib
from collections.abc import AsyncIterator, Awaitable
from typing import Any

import grpc
from grpc import StatusCode

from baton.conformance.results import Violation
from baton.conformance.rules.rule import STEPPED, able, rule
from baton.conformance.scheduler import orders
from baton.conformance.scheduler.harness import Harness
from baton.conformance.scheduler.kv_source import whole_range
from baton.conformance.state.attempt import SWAPPED_OUT, Attempt
from baton.net.channels import open_channel, short_cause
from baton.v1 import kv_pb2
from baton.v1.kv_pb2_grpc import KvServiceStub

TRANSFER = (STEPPED, able("transfer"))


class Peer:
    """Asks for the prompt of one attempt. Keywords change the range that is asked for."""

    def __init__(self, t: Harness, channel: grpc.aio.Channel, attempt: Attempt) -> None:
        place = attempt.place
        self.attempt = attempt
        self.whole = whole_range(t.hello.model, attempt.id, place.kv_secret, place.prompt_tokens)
        self._stub = KvServiceStub(channel)
        self._t = t
        self._timeout_s = t.settings.patience_s

    async def read(self, *, short: bool = False, **changes: Any) -> list[bytes]:
        """The blocks, one by one. With `short` they may be fewer than the range has."""
        wanted, size = self._range(changes), self.whole.block_bytes
        count = self._t.blocks_for(wanted.end - wanted.start)
        blocks: list[bytes] = []
        async for piece in self._stub.Read(
            kv_pb2.ReadRequest(range=wanted), timeout=self._timeout_s
        ):
            data = piece.data
            if len(data) % size or not data:
                raise Violation(
                    f"Read sent a piece of {len(data):,} bytes. Send whole blocks, each of "
                    f"kv_bytes_per_token * block_tokens = {size:,}."
                )
            blocks += [data[at : at + size] for at in range(0, len(data), size)]
            if len(blocks) > count:
                break
        if len(blocks) > count or (len(blocks) < count and not short):
            raise Violation(
                f"Read sent {len(blocks)} blocks for the tokens {wanted.start}:{wanted.end}, which "
                f"lie in {count}. The block that the range ends in is sent whole."
            )
        return blocks

    async def locate(self, **changes: Any) -> kv_pb2.LocateResponse:
        request = kv_pb2.LocateRequest(range=self._range(changes))
        return await self._stub.Locate(request, timeout=self._timeout_s)

    async def confirm(self, version: int, **changes: Any) -> kv_pb2.ConfirmResponse:
        request = kv_pb2.ConfirmRequest(range=self._range(changes), version=version)
        return await self._stub.Confirm(request, timeout=self._timeout_s)

    async def refuses(self, code: StatusCode, what: str, version: int, **changes: Any) -> None:
        await _expect(self.read(**changes), code, f"Read {what}")
        await _expect(self.locate(**changes), code, f"Locate {what}")
        await _expect(self.confirm(version, **changes), code, f"Confirm {what}")

    def _range(self, changes: dict[str, Any]) -> kv_pb2.KvRange:
        fields = {field.name: value for field, value in self.whole.ListFields()}
        return kv_pb2.KvRange(**fields | changes)


async def _expect(call: Awaitable[object], code: StatusCode, what: str) -> None:
    found = StatusCode.OK
    try:
        await call
    except grpc.aio.AioRpcError as error:
        found = error.code()
    except Violation:
        pass  # it sent something, and it matters little what
    if found != code:
        raise Violation(f"{what} got {found.name}, and must get {code.name}.")


@contextlib.asynccontextmanager
async def peer_of(t: Harness, salt: str = "") -> AsyncIterator[Peer]:
    """Has the usual prompt prefilled, and connects to the worker that holds it."""
    attempt, address = await t.begin(t.attempt(salt=salt)), t.hello.kv_address
    async with open_channel(address) as channel:
        try:
            yield Peer(t, channel, attempt)
        except grpc.aio.AioRpcError as error:
            raise Violation(
                f"A valid call to its KvService at {address} got {error.code().name} "
                f"({short_cause(error.details() or '')[:300]}). Serve a sequence's computed tokens "
                "at `kv_address` until it is released, and a share until it ends."
            ) from None


@rule(*TRANSFER)
async def kv_read(t: Harness) -> None:
    """Read sends the whole blocks of the range that is asked for."""
    async with peer_of(t) as peer:
        blocks, size = await peer.read(), t.hello.model.block_tokens
        # Not the last block, whose unwritten part may hold anything.
        if len(blocks) > 2 and await peer.read(start=size, end=2 * size) != blocks[1:2]:
            raise Violation(
                f"Read of the tokens {size}:{2 * size} sent other bytes than the second block of "
                "the whole prompt. Begin at the range's `start`."
            )


@rule(*TRANSFER)
async def kv_secret(t: Harness) -> None:
    """KV is served only to a caller with the attempt's secret, and only while it is held."""
    async with peer_of(t) as peer:
        version, secret = (await peer.locate()).version, peer.whole.secret
        await peer.refuses(
            StatusCode.NOT_FOUND, "with a wrong secret", version, secret=secret[::-1]
        )
        await peer.refuses(StatusCode.NOT_FOUND, "with no secret", version, secret=b"")
        await t.release(peer.attempt)
        await peer.refuses(StatusCode.NOT_FOUND, "of a released attempt", version)


@rule(*TRANSFER)
async def kv_refusals(t: Harness) -> None:
    """KV is refused to other weights and other layouts, and where it is not yet computed."""
    async with peer_of(t) as peer:
        version, whole = (await peer.locate()).version, peer.whole
        unfit = StatusCode.FAILED_PRECONDITION
        await peer.refuses(unfit, "with other weights", version, weights=whole.weights + "-other")
        await peer.refuses(
            unfit, "with other block_bytes", version, block_bytes=whole.block_bytes * 2
        )
        await peer.refuses(
            StatusCode.OUT_OF_RANGE, "past the computed tokens", version, end=whole.end + 1
        )


@rule(*TRANSFER)
async def kv_confirm(t: Harness) -> None:
    """Confirm succeeds only if the blocks have been the attempt's ever since Locate."""
    async with peer_of(t) as peer:
        found, count = await peer.locate(), t.blocks_for(peer.whole.end)
        if found.pool and len(found.blocks) != count:
            raise Violation(f"Locate named {len(found.blocks)} blocks for a range of {count}.")
        await peer.confirm(found.version)
        try:
            await peer.confirm(found.version ^ 1)
        except grpc.aio.AioRpcError:
            pass
        else:
            raise Violation("Confirm took a version that Locate never gave. Compare the two.")
        if t.hello.budgets.host_blocks >= t.blocks_for(peer.attempt.limit):
            t.order(orders.swap_out(peer.attempt))
            await t.expect(peer.attempt, SWAPPED_OUT)
            await peer.refuses(StatusCode.NOT_FOUND, "of a swapped-out attempt", found.version)
