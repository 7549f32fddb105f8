"""The election on simulated time, with the default duration."""

import asyncio
import random
import selectors
from functools import partial
from itertools import count, pairwise

import pytest

from scheduler_svc.server.election import elector
from scheduler_svc.server.election.elector import LeaderElector
from scheduler_svc.server.election.lease import LeaseError, LeaseRecord
from scheduler_svc.server.election.settings import LeaseSettings

DURATION_S = LeaseSettings.lease_duration_s


class Clock(selectors.SelectSelector):
    """A loop with this selector skips the time for which it would wait."""

    now_s = 0.0

    def select(self, timeout=None):
        self.now_s += timeout
        return []


class World:
    def __init__(self, loop):
        self.loop = loop
        self.record = LeaseRecord()
        self.versions = map(str, count())
        self.terms = []  # of [scheduler, start, end]

    def run(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))

    def leaders(self):
        return [who for who, _, end_s in self.terms if end_s is None]

    def start(self, **options):
        scheduler = Scheduler(self, **options)
        self.run(1)
        return scheduler


class Scheduler:
    """Takes part in the election, and is also its own link to the lease."""

    path = "test/baton"

    def __init__(self, world, duration_s=DURATION_S):
        self.duration_s = duration_s
        self.delay_s = lambda: 0.005  # of each message, either way
        self.cut_off = False
        self.election = LeaderElector(self)
        self.task = world.loop.create_task(self._take_turns())
        self._world = world

    async def read(self):
        return await self._call(lambda: self._world.record)

    async def write(self, last, holder):
        def swap():
            if self._world.record.version != last.version:
                return False
            self._world.record = LeaseRecord(
                True, next(self._world.versions), holder, self.duration_s
            )
            return True

        return await self._call(swap)

    async def _call(self, effect):
        """A call that its sender has given up may still take effect."""
        loop, answer = self._world.loop, asyncio.Queue()
        if not self.cut_off:
            back_s = self.delay_s()
            loop.call_later(
                self.delay_s(), lambda: loop.call_later(back_s, answer.put_nowait, effect())
            )
        try:
            return await asyncio.wait_for(answer.get(), self.duration_s / 4)
        except TimeoutError:
            raise LeaseError("no answer") from None

    async def _take_turns(self):
        await self.election.enter()
        while True:
            await self.election.win()
            self._world.terms.append(term := [self, self._world.loop.time(), None])
            try:
                self.reason = await self.election.hold()
            finally:
                term[2] = self._world.loop.time()


@pytest.fixture
def world(monkeypatch):
    clock = Clock()
    loop = asyncio.SelectorEventLoop(clock)
    loop.time = lambda: clock.now_s
    monkeypatch.setattr(elector, "monotonic", loop.time)
    yield World(loop)
    tasks = asyncio.all_tasks(loop)
    for task in tasks:
        task.cancel()
    loop.run_until_complete(asyncio.wait(tasks))
    loop.close()


def test_a_leader_keeps_its_term_through_a_short_outage(world):
    first, second = world.start(), world.start()
    world.run(100)
    first.cut_off = second.cut_off = True
    world.run(3)
    first.cut_off = second.cut_off = False
    world.run(100)
    assert world.leaders() == [first] and len(world.terms) == 1


def test_a_leader_that_is_cut_off_stops_two_seconds_before_the_standby_starts(world):
    first, second = world.start(), world.start()
    first.cut_off, cut_s = True, world.loop.time()
    world.run(30)
    (_, _, stopped_s), (_, started_s, _) = world.terms
    assert world.leaders() == [second]
    assert first.reason == "it could not be renewed for 8 s"
    assert stopped_s + 2 <= started_s <= cut_s + 11


def test_a_leader_leads_again_as_soon_as_a_long_outage_ends(world):
    first = world.start()
    first.cut_off = True
    world.run(60)
    assert world.leaders() == []
    first.cut_off = False
    world.run(4)
    assert world.leaders() == [first]


def test_only_the_holder_frees_the_lease_and_the_standby_then_leads_at_once(world):
    first, second, third = world.start(), world.start(), world.start()
    for leaving, leader in ((third, first), (first, second)):
        leaving.task.cancel()
        world.loop.run_until_complete(leaving.election.resign())
        world.run(0.6)
        assert world.leaders() == [leader]


def test_a_standby_waits_for_the_holders_duration_and_not_its_own(world):
    first, second = world.start(duration_s=60), world.start(duration_s=2)
    first.cut_off = True
    world.run(55)
    assert len(world.terms) == 1
    world.run(10)
    assert world.leaders() == [second]


def test_deleting_the_lease_changes_no_leader(world):
    first, _ = world.start(), world.start()
    for _ in range(10):
        world.record = LeaseRecord()
        world.run(3.1)
    assert world.leaders() == [first] and len(world.terms) == 1


@pytest.mark.parametrize("seed", range(10))
def test_terms_never_overlap_whatever_the_network_does(world, seed):
    rng = random.Random(seed)
    schedulers = [world.start() for _ in range(3)]
    for _ in range(30):
        for each in schedulers:
            each.cut_off = rng.random() < 0.3
            each.delay_s = partial(rng.uniform, 0, rng.choice([0.01, 1.2, 6]))
        world.run(rng.uniform(1, 20))
    for each in schedulers:
        each.cut_off, each.delay_s = False, lambda: 0.005
    world.run(20)
    assert len(world.leaders()) == 1 and len(world.terms) > 3
    for (_, _, end_s), (_, start_s, _) in pairwise(world.terms):
        assert end_s is not None and end_s <= start_s
