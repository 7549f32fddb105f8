import asyncio
import contextlib

import msgspec
import pytest
import zmq.asyncio

from baton.adapter.cache import subscription
from baton.adapter.cache.subscription import Subscription
from baton.adapter.dialects.event_sources import EventSource
from tests.support.fakes.kv_events import Publisher
from tests.support.rigs.server_rig import until


class Listener:
    def __init__(self):
        self.heard = []

    async def begin(self, *, from_start):
        self.heard.append("start" if from_start else "gap")

    async def apply(self, payload):
        self.heard += msgspec.msgpack.decode(payload)[1]

    async def up_to(self, last):
        async def look():
            return last in self.heard

        await until(look)
        return self.heard


@contextlib.asynccontextmanager
async def following(publisher, replay_endpoint=None):
    context, listener = zmq.asyncio.Context(), Listener()
    source = EventSource(publisher.endpoint, replay_endpoint or publisher.replay_endpoint, "kv")
    task = asyncio.create_task(Subscription(context, source, listener).run())
    try:
        await publisher.subscribed()
        yield listener
    finally:
        task.cancel()
        await asyncio.wait([task])
        context.destroy(linger=0)


async def publish(publisher, *events, dropped=()):
    for event in events:
        publisher.dropping = event in dropped
        await publisher.publish([event])


@pytest.mark.parametrize("topic_in_replay", [True, False], ids=["current", "older"])
async def test_what_came_before_it_and_what_was_dropped_is_replayed_once(topic_in_replay):
    async with Publisher(100, topic_in_replay=topic_in_replay) as publisher:
        await publish(publisher, 0, 1)
        async with following(publisher) as listener:
            await listener.up_to(1)
            await publish(publisher, 2, 3, 4, 5, 6, dropped=(3, 4))
            assert await listener.up_to(6) == ["start", *range(7)]


async def test_a_gap_is_told_where_there_is_no_replay():
    async with Publisher() as publisher, following(publisher) as listener:
        await publish(publisher, 0, 1, 2, dropped=[1])
        assert await listener.up_to(2) == ["start", 0, "gap", 2]


async def test_a_gap_is_told_where_the_replay_does_not_reach_back_far_enough():
    async with Publisher(replay_steps=2) as publisher:
        await publish(publisher, 0, 1, 2)
        async with following(publisher) as listener:
            assert await listener.up_to(2) == ["gap", 1, 2]


async def test_a_replay_endpoint_that_does_not_answer_holds_nothing_up(monkeypatch):
    monkeypatch.setattr(subscription, "REPLAY_TIMEOUT_S", 0.01)
    nobody = Publisher(replay_steps=1).replay_endpoint
    async with Publisher() as publisher, following(publisher, nobody) as listener:
        await publish(publisher, 0, 1, 2, dropped=[1])
        assert await listener.up_to(2) == ["start", 0, "gap", 2]


async def test_a_restart_is_noticed_though_the_new_engines_numbers_seem_to_follow(monkeypatch):
    monkeypatch.setattr(subscription, "RECONNECT_S", 0.01)
    async with Publisher(100) as publisher, following(publisher) as listener:
        await publish(publisher, "old")
        await listener.up_to("old")
        await publisher.stop()
        await listener.up_to("gap")
        publisher.start()
        await publish(publisher, 0, 1, dropped=[0])
        assert await listener.up_to(1) == ["start", "old", "gap", "start", 0, 1]


async def test_a_restart_behind_a_proxy_is_noticed_by_its_numbers():
    async with Publisher() as publisher, following(publisher) as listener:
        await publish(publisher, "a", "b")
        publisher.batches.clear()
        await publish(publisher, "c")
        assert await listener.up_to("c") == ["start", "a", "b", "start", "c"]


async def test_a_cancel_ends_it_though_it_comes_with_a_replayed_batch():
    class Cancelling(Listener):
        async def begin(self, *, from_start):
            task.cancel()

    async with Publisher(100) as publisher:
        await publish(publisher, *range(100))
        source = EventSource(publisher.endpoint, publisher.replay_endpoint, "kv")
        context = zmq.asyncio.Context()
        task = asyncio.create_task(Subscription(context, source, Cancelling()).run())
        try:
            await until(task.cancelled, 10)
        finally:
            context.destroy(linger=0)
