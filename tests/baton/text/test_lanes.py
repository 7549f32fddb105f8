"""The order in which prompts are worked on."""

import asyncio
import threading
from functools import partial
from types import SimpleNamespace

import pytest

from baton.text import lanes as lanes_module
from baton.text.lanes import Lanes, Share

HUGE = 1_000_000


async def order_of(shares):
    lanes, order = Lanes(), []
    await asyncio.gather(*(lanes.run(partial(order.append, s), s, 1000) for s in shares))
    return order


async def test_urgent_work_goes_first_and_then_tenants_by_their_weights():
    light, heavy, urgent = Share("light", 1), Share("heavy", 3), Share("late", urgency=-1)
    order = await order_of([light] * 20 + [heavy] * 20 + [urgent])
    assert order[0] == urgent
    assert (order[1:17].count(light), order[1:17].count(heavy)) == (4, 12)


async def test_a_short_prompt_does_not_wait_behind_a_huge_one_and_one_that_left_is_not_run():
    lanes, release, ran = Lanes(), threading.Event(), []
    huge = asyncio.create_task(lanes.run(release.wait, Share(), HUGE))
    left = asyncio.create_task(lanes.run(partial(ran.append, "left"), Share(), HUGE))
    assert await lanes.run(lambda: "short", Share(), 10) == "short"
    left.cancel()
    await asyncio.wait([left])
    release.set()
    assert await huge
    await lanes.wait_idle(30)
    assert not ran


async def test_a_short_prompt_does_not_wait_behind_a_short_grammar():
    lanes, release = Lanes(), threading.Event()
    compiling = asyncio.create_task(lanes.run(partial(release.wait, 30), Share(), 10, True))
    await asyncio.sleep(0)
    assert await lanes.run(lambda: "short", Share(), 10) == "short"
    release.set()
    assert await compiling


async def test_a_tenant_is_charged_for_the_time_that_its_grammars_take(monkeypatch):
    lanes, order, took_s = Lanes(), [], {"slow": 1, "quick": 0.01}
    clock = SimpleNamespace(monotonic=lambda: sum(map(took_s.get, order)))
    monkeypatch.setattr(lanes_module, "time", clock)
    tenants = ["slow"] * 3 + ["quick"] * 10
    await asyncio.gather(*(lanes.run(partial(order.append, t), Share(t), 9, True) for t in tenants))
    assert order == ["slow", *["quick"] * 10, "slow", "slow"]


async def test_an_error_or_a_panic_goes_to_its_own_job_only():
    def fail(error):
        raise error

    lanes = Lanes()
    works = [partial(fail, ValueError()), partial(fail, BaseException()), lambda: "fine"]
    bad, panic, fine = (asyncio.create_task(lanes.run(work, Share(), 1)) for work in works)
    with pytest.raises(ValueError):
        await bad
    with pytest.raises(RuntimeError):
        await panic
    assert await fine == "fine"
