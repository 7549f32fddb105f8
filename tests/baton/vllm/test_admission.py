"""The protocol's rules, with the test in the scheduler's place."""

import threading

import pytest

from baton.v1 import worker_pb2 as pb
from baton.vllm import admission
from baton.vllm.connection import Epoch
from baton.vllm.settings import PluginSettings
from tests.support.fakes.small_engine import SmallEngine


class Script:
    def __init__(self, slots=2, attached=True, **settings):
        self.epoch, self.has_orders, self.reports = None, threading.Event(), []
        self.stays_away = False
        self.engine = SmallEngine(self, PluginSettings(**settings), slots)
        if attached:
            self.attach()

    def attach(self):
        self.epoch = Epoch(self.reports.append)

    def step(self, *orders) -> list[str]:
        """Takes orders such as "run 1", and returns what was reported since the last step."""
        for kind, handle in map(str.split, orders):
            self.epoch.orders.append(pb.Order(**{kind: int(handle)}))
        self.engine.step()
        reported = []
        for own in (report.own for report in self.reports):
            reported += [f"announced {each.handle}" for each in own.announced]
            reported += [
                f"{h} has {n}" for h, n in zip(own.handles, own.output_tokens, strict=True)
            ]
            for event in own.events:
                kind = pb.OwnEventKind.Name(event.kind).removeprefix("OWN_EVENT_KIND_")
                reported.append(f"{kind} {event.handle}")
        self.reports.clear()
        return reported


@pytest.fixture(autouse=True)
def no_regular_counts(monkeypatch):
    monkeypatch.setattr(admission, "COUNT_INTERVAL_S", float("inf"))


def test_a_request_waits_for_admission_and_its_first_and_last_counts_go_at_once():
    script = Script()
    request = script.engine.add("a", max_tokens=3)
    assert script.step() == ["announced 1"]
    assert (script.step(), request.num_output_tokens) == ([], 0)
    assert script.step("run 1") == []
    assert [script.step() for _ in range(3)] == [["1 has 1"], [], ["1 has 3", "FINISHED 1"]]


def test_other_counts_go_together_when_they_are_due(monkeypatch):
    script = Script()
    script.engine.add("a"), script.engine.add("b"), script.engine.add("held")
    script.step("run 1", "run 2"), script.step(), script.step()
    monkeypatch.setattr(admission, "COUNT_INTERVAL_S", 0)
    assert sorted(script.step()) == ["1 has 3", "2 has 3"]


def test_an_evicted_request_stops_and_waits_to_be_admitted_again():
    script = Script()
    request = script.engine.add("a")
    script.step("run 1"), script.step()
    assert script.step("evict 1") == ["1 has 2", "STOPPED 1"]
    request.num_output_tokens += 1  # it was still on the device, and is no sign of a new start
    assert (script.step(), script.step("run 1"), request.preemptions) == ([], [], 1)
    assert script.step() == ["1 has 4"]


def test_one_that_was_admitted_and_had_no_slot_yet_is_stopped_too():
    script = Script(slots=0)
    request = script.engine.add("a")
    script.step("run 1")
    assert script.step("evict 1") == ["STOPPED 1"]
    assert (script.engine.held, request.preemptions) == ({request}, 0)


def test_orders_that_crossed_the_news_are_ignored():
    script = Script()
    script.engine.add("held"), script.engine.add("gone")
    script.engine.admission.end("gone", finished=False)
    reported = script.step("evict 1", "run 2", "evict 2", "run 9", "release 1")
    assert reported == ["announced 1", "announced 2", "ABORTED 2"]
    assert not script.engine.running


def test_the_engines_own_preemption_is_reported_once_even_if_an_order_crosses_it():
    script = Script()
    request = script.engine.add("a")
    script.step("run 1")
    script.engine.preempt(request)
    script.engine.admission.preempted("a")
    assert script.step("evict 1") == ["STOPPED 1"]
    assert script.engine.held == {request}


def test_an_eviction_that_cannot_be_done_yet_is_confirmed_when_it_is():
    script = Script()
    request = script.engine.add("a")
    request.loading = True
    script.step("run 1"), script.step()
    assert script.step("evict 1") == script.step() == []
    request.loading = False
    assert script.step() == ["1 has 4", "STOPPED 1"]


def test_a_new_admission_calls_such_an_eviction_off():
    script = Script()
    request = script.engine.add("a")
    request.loading = True
    script.step("run 1"), script.step(), script.step("evict 1")
    assert script.step("run 1") == ["1 has 3", "STOPPED 1"]
    request.loading = False
    assert (script.step(), request.preemptions) == (["1 has 4"], 0)


def test_a_new_epoch_hears_of_running_requests_first_and_the_others_are_held():
    script = Script(slots=1, attached=False)
    first, second = script.engine.add("a"), script.engine.add("b")
    script.engine.waiting.reverse()
    assert script.step() == script.step() == []
    script.attach()
    script.engine.step()
    announced = script.reports[0].own.announced
    assert [(each.request_id, each.output_tokens) for each in announced] == [("b", 2), ("a", 0)]
    assert script.step() == ["announced 2", "announced 1", "STARTED 2", "2 has 3"]
    assert (script.engine.running, script.engine.held) == ([second], {first})


def test_a_long_backlog_is_announced_in_reports_of_bounded_size():
    script = Script(attached=False)
    for index in range(2500):
        script.engine.add(str(index))
    script.attach()
    script.engine.step()
    assert [len(report.own.announced) for report in script.reports] == [1000, 1000, 500]


def test_without_an_epoch_held_requests_start_in_their_order_of_arrival():
    script = Script(slots=3)
    requests = [script.engine.add(name) for name in "abc"]
    script.epoch = None
    script.step()
    assert script.engine.running == requests


def test_a_scheduler_that_admits_nothing_cannot_keep_the_engine_idle():
    script = Script(idle_hold_s=0.05)
    request = script.engine.add("a")
    reported = []
    while not request.num_output_tokens:
        reported += script.step()
    assert reported == ["announced 1", "STARTED 1", "1 has 1"]


def test_an_observer_plays_along_and_touches_nothing():
    script = Script(attached=False, observe=True)
    request = script.engine.add("a", max_tokens=8)
    script.step()
    script.attach()
    script.engine.step()
    assert script.reports[0].own.announced[0].observed
    assert script.step() == ["announced 1"]
    assert script.step("run 1") + script.step() == ["1 has 4"]
    assert script.step("evict 1") == ["1 has 5", "STOPPED 1"]
    assert [script.step() for _ in range(3)] == [[], [], ["1 has 8", "FINISHED 1"]]
    assert request.preemptions == 0
