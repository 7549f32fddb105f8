"""Joins a server's events, the scheduler's orders and the reports.

The mirrors are touched only by one thread of their own, so that a long prompt's blocks, or a whole
cache that gets new hashes, hold up no token.
"""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import zmq.asyncio

from baton.adapter.cache import mirror
from baton.adapter.cache.mirror import Mirror, Naming
from baton.adapter.cache.subscription import Subscription
from baton.adapter.discovery import Registration
from baton.v1 import worker_pb2 as pb

log = logging.getLogger(__name__)

NEWS_INTERVAL_S = 0.02

Tell = Callable[[pb.CacheNews], None]


class CacheFollower:
    def __init__(self, registration: Registration) -> None:
        hello, sources = registration.hello, registration.event_sources
        self._naming = Naming(hello.model.block_tokens)
        kv_tokens = hello.budgets.kv_blocks * hello.model.block_tokens // len(sources)
        max_bytes, duplicates = mirror.MAX_BYTES // len(sources), registration.dialect.stores_twice
        self._mirrors = [
            (source, Mirror(self._naming, kv_tokens, max_bytes, duplicates)) for source in sources
        ]
        self._thread = ThreadPoolExecutor(1, "baton-kv-events")
        self._changed = asyncio.Event()
        self._tell: Tell = lambda news: None

    def begin_epoch(self, tell: Tell) -> None:
        self._tell = tell
        self._change(self._naming.hashes.retell)

    def placed(self, place: pb.Place) -> None:
        """Call it before the server gets the request."""
        if place.HasField("hash_seed") and not place.HasField("passthrough"):
            self._change(partial(self._learn, place))

    async def run(self) -> None:
        context = zmq.asyncio.Context()
        try:
            async with asyncio.TaskGroup() as tasks:
                for source, each in self._mirrors:
                    listener = _Listener(each, self._change)
                    tasks.create_task(Subscription(context, source, listener).run())
                await self._report()
        except Exception:  # the cache is only a hint, so requests must not be lost to a bug here
            log.exception("stopped following the KV events")
            self._tell(pb.CacheNews(cleared=True, incomplete=True))
        finally:
            context.destroy(linger=0)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _change(self, change: Callable[[], None]) -> asyncio.Future[None]:
        self._changed.set()
        return asyncio.wrap_future(self._thread.submit(change))

    async def _report(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            tell = self._tell  # if the epoch ends meanwhile, the next is told all again
            for news in await asyncio.wrap_future(self._thread.submit(self._take_news)):
                tell(news)
            await asyncio.sleep(NEWS_INTERVAL_S)

    # What follows runs on the mirrors' thread.

    def _learn(self, place: pb.Place) -> None:
        self._naming.prompts.add(place.cache_salt, place.token_ids)
        for salt in self._naming.seeds.learn(place.cache_salt, place.hash_seed):
            for _, each in self._mirrors:
                each.rehash(salt)

    def _take_news(self) -> list[pb.CacheNews]:
        return self._naming.hashes.take_news(not all(each.is_complete for _, each in self._mirrors))


class _Listener:
    def __init__(
        self, target: Mirror, change: Callable[[Callable[[], None]], asyncio.Future[None]]
    ) -> None:
        self._mirror, self._change = target, change

    async def begin(self, *, from_start: bool) -> None:
        await self._change(partial(self._mirror.clear, is_engine_empty=from_start))

    async def apply(self, payload: bytes) -> None:
        await self._change(partial(self._mirror.apply, payload))
