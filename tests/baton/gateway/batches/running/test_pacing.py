from dataclasses import dataclass

from baton.gateway.batches.running.pacing import Load, feed, total_load
from baton.v1.scheduler_pb2 import GetLoadResponse

IDLE, FLOODED = Load(slots=16, usable_slots=16, waiting=0), Load(16, 0, 10_000)


@dataclass(eq=False)
class Source:
    tenant: str = "a"
    running: int = 0
    waiting: int = 0
    left: int = 1000
    choices: int = 1
    started: int = 0

    @property
    def can_start(self):
        return self.started < self.left

    def count_waiting(self):
        return self.waiting

    def start_line(self):
        self.started += 1
        self.running += self.choices
        self.waiting += self.choices
        return self.choices


def started(load, *sources):
    feed(sources, load)
    return [source.started for source in sources]


def test_it_fills_the_free_slots_and_keeps_half_as_many_waiting():
    assert started(IDLE, Source()) == [24]
    assert started(Load(16, 3, 6), Source(running=19, waiting=6)) == [5]
    assert started(Load(16, 0, 8), Source(running=24, waiting=8)) == [0]


def test_a_line_counts_for_each_of_its_choices():
    assert started(IDLE, Source(choices=10)) == [3]


def test_tenants_have_equal_parts_however_many_batches_each_has():
    assert started(IDLE, Source("a"), Source("a"), Source("a"), Source("b")) == [4, 4, 4, 12]


def test_a_new_batch_goes_before_one_that_has_the_slots():
    assert started(Load(16, 2, 4), Source(running=18, waiting=4), Source()) == [0, 6]


def test_what_one_cannot_use_goes_to_the_others():
    assert started(IDLE, Source("a", left=2), Source("b")) == [2, 22]


def test_behind_a_long_queue_each_tenant_still_has_a_few_lines_waiting():
    assert started(FLOODED, Source("a"), Source("b", running=3, waiting=3)) == [4, 1]


def test_lines_that_wait_for_a_quota_are_bounded_though_no_load_counts_them():
    assert started(IDLE, Source("a", running=24, waiting=24), Source("b")) == [0, 24]


def test_the_cells_that_are_ready_add_up():
    cell = GetLoadResponse(ready=True, slots=8, free_slots=1, preemptible_slots=2, waiting_ahead=5)
    assert total_load([cell]) == Load(8, 3, 5)  # an older scheduler names no limit
    cell.max_waiting = 20
    assert total_load([cell, cell, GetLoadResponse()]) == Load(16, 6, 10, 40)
    assert total_load([GetLoadResponse()]) is None


def test_it_leaves_half_of_a_short_queue_to_other_requests():
    assert started(Load(64, 64, 0, max_waiting=24), Source()) == [12]
    assert started(Load(64, 0, 12, max_waiting=24), Source(running=76, waiting=12)) == [0]
    assert started(Load(64, 64, 0, max_waiting=1), Source()) == [1]


def test_a_further_gateway_adds_one_line_to_a_half_full_queue():
    assert started(Load(64, 0, 12, max_waiting=24), Source()) == [1]
