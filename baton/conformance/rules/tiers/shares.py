"""The worker as the source of cached blocks, called as another worker would."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from typing import Any, NamedTuple

import grpc
from grpc import StatusCode

from baton.conformance.results import Violation
from baton.conformance.rules.kv_service import Peer, peer_of
from baton.conformance.rules.rule import able, rule
from baton.conformance.rules.tiers.steps import (
    FILLABLE,
    SHARES,
    empty_host,
    evict_all,
    new_hashes,
    run_copy,
    save,
    unknown_hash,
)
from baton.conformance.scheduler.harness import Harness
from baton.conformance.scheduler.session import HEARTBEAT_S
from baton.v1 import worker_pb2 as pb

_LONG_LIFETIME_MS = 600_000.0
_SHORT_LIFETIME_MS = 100.0
_LEAST_WAIT_S = 0.9  # of the second for which a call waits for its order

_Range = dict[str, Any]  # the fields of a KvRange, as Peer takes them


class _Cached(NamedTuple):
    peer: Peer
    salt: str
    hashes: list[int]
    blocks: list[bytes]


@contextlib.asynccontextmanager
async def _cached_prompt(t: Harness) -> AsyncIterator[_Cached]:
    salt, hashes = new_hashes(t)
    async with peer_of(t, salt) as peer:
        blocks = (await peer.read())[: len(hashes)]
        await t.release(peer.attempt)
        yield _Cached(peer, salt, hashes, blocks)


def _new_share(t: Harness, hashes: Sequence[int], lifetime_ms: float) -> tuple[pb.Order, _Range]:
    share = pb.ShareBlocks(
        id=next(t.ids), secret=secrets.token_bytes(16), block_hashes=hashes, lifetime_ms=lifetime_ms
    )
    end = len(hashes) * t.hello.model.block_tokens
    wanted = {"attempt": share.id, "secret": share.secret, "end": end, "cached": True}
    return pb.Order(share_blocks=share), wanted


async def _share(
    t: Harness, hashes: Sequence[int], lifetime_ms: float = _LONG_LIFETIME_MS
) -> _Range:
    """Returns once the worker has the order."""
    order, wanted = _new_share(t, hashes, lifetime_ms)
    t.order(order)
    await t.settle()
    return wanted


async def _expect_blocks(
    peer: Peer, wanted: _Range, expected: list[bytes], what: str, advice: str
) -> None:
    blocks = await peer.read(short=True, **wanted)
    if len(blocks) != len(expected):
        raise Violation(f"Read sent {len(blocks)} blocks of {what}, not {len(expected)}. {advice}")
    if blocks != expected:
        raise Violation(
            f"Read sent other bytes for {what} than for the sequence that wrote those blocks. "
            "Token 0 of a share is the start of its first block."
        )


async def _refusal(call: Awaitable[object], what: str, id: int) -> str:
    """Returns its text, less the id that was asked for."""
    code, text = StatusCode.OK, ""
    try:
        await call
    except grpc.aio.AioRpcError as error:
        code, text = error.code(), error.details() or ""
    if code != StatusCode.NOT_FOUND:
        raise Violation(f"{what} got {code.name}, and must get NOT_FOUND.")
    return text.replace(str(id), "").replace(f"{id:x}", "")


async def _refusals(peer: Peer, version: int, ranges: dict[str, _Range]) -> dict[str, list[str]]:
    """The texts by method. The calls are made together, since each may wait for a second."""
    calls = [
        (method, _refusal(call, f"{method} {what}", wanted["attempt"]))
        for what, wanted in ranges.items()
        for method, call in (
            ("Read", peer.read(short=True, **wanted)),
            ("Locate", peer.locate(**wanted)),
            ("Confirm", peer.confirm(version, **wanted)),
        )
    ]
    ends = await asyncio.gather(*(call for _, call in calls), return_exceptions=True)
    texts: dict[str, list[str]] = {}
    for (method, _), end in zip(calls, ends, strict=True):
        if isinstance(end, BaseException):
            raise end
        texts.setdefault(method, []).append(end)
    return texts


@rule(*SHARES)
async def share_read(t: Harness) -> None:
    """A share serves the blocks that it names and no others, up to the first that is gone."""
    async with _cached_prompt(t) as (peer, _, hashes, blocks):
        advice = "Serve a share's blocks from the prefix cache."
        await _expect_blocks(peer, await _share(t, hashes), blocks, "a share", advice)
        wanted = await _share(t, hashes[1:])
        await _expect_blocks(peer, wanted, blocks[1:], "a share that begins mid-prompt", advice)
        wanted = await _share(t, [hashes[0], unknown_hash(), hashes[1]])
        advice = "End with OK at the first block that is gone."
        await _expect_blocks(peer, wanted, blocks[:1], "a share whose second it lacks", advice)
        wanted = await _share(t, hashes[:1]) | {"end": 2 * t.hello.model.block_tokens}
        with contextlib.suppress(grpc.aio.AioRpcError):  # it may also refuse such a range
            advice = "Serve only the blocks that the order names."
            await _expect_blocks(peer, wanted, blocks[:1], "a share of one block", advice)


@rule(*SHARES)
async def early_reader(t: Harness) -> None:
    """A call that sets `cached` waits for a ShareBlocks that has not come yet."""
    async with _cached_prompt(t) as (peer, _, hashes, _):
        order, wanted = _new_share(t, hashes, _LONG_LIFETIME_MS)
        started_s, read = time.monotonic(), asyncio.create_task(peer.read(**wanted))
        await asyncio.wait([read], timeout=HEARTBEAT_S)
        t.order(order)
        try:
            await read
        except grpc.aio.AioRpcError as error:
            if time.monotonic() - started_s < _LEAST_WAIT_S:
                raise Violation(
                    f"A Read that came just before its ShareBlocks got {error.code().name}. Wait "
                    "a second for an unknown id: the two workers get their orders independently."
                ) from None


@rule(*SHARES)
async def share_secret(t: Harness) -> None:
    """A share is read only with its own secret. A hash alone reads nothing and reveals nothing."""
    async with _cached_prompt(t) as (peer, _, hashes, _):
        wanted, other = await _share(t, hashes), await _share(t, hashes)
        ranges = {
            "with another share's secret": wanted | {"secret": other["secret"]},
            "with no secret": wanted | {"secret": b""},
            "of an unknown id": wanted | {"attempt": next(t.ids)},
            "by a cached block's hash": wanted | {"attempt": hashes[0], "secret": b""},
            "by an unknown hash": wanted | {"attempt": unknown_hash(), "secret": b""},
        }
        version = (await peer.locate(**wanted)).version
        for method, texts in (await _refusals(peer, version, ranges)).items():
            for what, text in zip(ranges, texts, strict=True):
                if text != texts[-1]:
                    raise Violation(
                        f"{method} {what} got {text[:100]!r}, and by an unknown hash "
                        f"{texts[-1][:100]!r}. Refuse all alike, or a caller learns what is cached."
                    )


@rule(*SHARES)
async def share_lifetime(t: Harness) -> None:
    """A share ends after its `lifetime_ms`, and with its stream."""
    async with _cached_prompt(t) as (peer, _, hashes, _):
        earlier = await _share(t, hashes)
        version = (await peer.locate(**earlier)).version
        await t.reconnect()
        expired = await _share(t, hashes, _SHORT_LIFETIME_MS)
        await t.listen(2 * _SHORT_LIFETIME_MS / 1000)
        ranges = {"after a share's lifetime": expired, "of an earlier stream's share": earlier}
        await _refusals(peer, version, ranges)


@rule(*SHARES, FILLABLE)
async def share_evicted(t: Harness) -> None:
    """A share holds no block, and one that is evicted during a copy is not confirmed."""
    async with _cached_prompt(t) as (peer, salt, hashes, _):
        wanted = await _share(t, hashes)
        found = await peer.locate(**wanted)
        confirmed = (await peer.confirm(found.version, **wanted)).blocks
        if found.pool and not len(found.blocks) == confirmed == len(hashes):
            raise Violation(
                f"Of {len(hashes)} shared blocks Locate named {len(found.blocks)}, and Confirm "
                f"{confirmed}. Give ConfirmResponse the leading blocks that are still in place."
            )
        await evict_all(t)
        advice = "Evict shared blocks like any others, and look for each as it is read."
        await _expect_blocks(peer, wanted, [], "a share whose blocks were evicted", advice)
        await t.run(t.attempt(salt=salt))
        if confirmed := (await peer.confirm(found.version, **wanted)).blocks:
            raise Violation(
                f"Confirm vouched for {confirmed} blocks that were evicted after Locate, and then "
                "computed again. Count only those that have stayed in place throughout."
            )


@rule(*SHARES, able("host_cache"), FILLABLE)
async def share_from_host(t: Harness) -> None:
    """A share also serves blocks that are only in host memory."""
    async with _cached_prompt(t) as (peer, _, hashes, blocks):
        empty_host(t, len(hashes))
        await run_copy(t, save(t, hashes))
        await evict_all(t)
        wanted, advice = await _share(t, hashes), "Look for each block in both tiers."
        await _expect_blocks(peer, wanted, blocks, "a share that is in host memory", advice)
