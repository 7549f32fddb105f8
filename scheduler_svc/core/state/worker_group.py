"""Healthy workers that can do the same things, indexed so that no decision looks at them all."""

from collections import Counter
from collections.abc import Callable, Hashable
from math import inf
from typing import Any

from baton.costs import StepShape
from scheduler_svc.core.state.entities import Worker
from scheduler_svc.core.state.sorted_index import SortedIndex

Order = Callable[[Worker], Any]  # a key that changes only when the worker is touched


def for_prompts(worker: Worker) -> tuple[float, float, int]:
    """First those with no prompt left to order, or only less urgent ones. Then the first free."""
    most_urgent, tokens = inf, 0
    for attempt in worker.prefilling:
        if unfilled := attempt.request.unfilled_tokens:
            most_urgent, tokens = min(most_urgent, attempt.request.urgency), tokens + unfilled
    if not worker.stepped:
        return (0, sum(attempt.request.length for attempt in worker.prefilling), worker.slots_used)
    free_at_s = worker.free_at_s + worker.timing.prefill_ms(0, tokens) / 1e3
    return (-most_urgent, free_at_s if worker.prefilling else 0.0, worker.slots_used)


def for_answers(worker: Worker) -> float:
    """About the time of a step, weighted as the score weighs it."""
    slots = worker.slots_used + len(worker.reservations)
    step_ms = worker.timing.step_ms(StepShape(slots, worker.kv.used * worker.spec.block_tokens))
    return step_ms * (1 + slots / worker.spec.max_sequences)


def by_room(worker: Worker) -> tuple[bool, float]:
    growth_blocks = worker.growth.expected_tokens / worker.spec.block_tokens
    return (worker.free_slots <= 0, growth_blocks - worker.free_blocks)


def by_victims(worker: Worker) -> tuple[float, int]:
    """First where the least urgent work runs, and the most of it."""
    least_urgent = max(worker.holders, default=-inf)
    return (-least_urgent, -worker.holders.get(least_urgent, 0))


def by_pinned(worker: Worker) -> float:
    return len(worker.pinning) / worker.spec.max_sequences


def by_size(worker: Worker) -> int:
    return -worker.max_length


def likeness(worker: Worker) -> Hashable:
    """Equal for the workers of one group. They may differ in size and speed."""
    spec = worker.spec
    takes = (spec.weights, spec.features, spec.adapters, spec.encoder_tokens)
    return (worker.role, worker.stepped, spec.can_transfer, spec.can_lend, spec.can_evict, takes)


class WorkerGroup:
    """An index is made on first use, and catches up with the touched workers on each later one."""

    def __init__(self, example: Worker, prefills: bool, decodes: bool) -> None:
        self.example = example  # it may have left since
        self.prefills, self.decodes = prefills, decodes
        self.workers: dict[Worker, None] = {}
        self.slots = self.kv_tokens = self.host_tokens = self.shortest = self.longest = 0
        self._indexes: dict[Order, tuple[SortedIndex[Worker], dict[Worker, None]]] = {}
        # Of all workers together, by `victim_priority`, and what each worker has added to them.
        self._runners: Counter[float] = Counter()
        self._holders: Counter[float] = Counter()
        self._counted: dict[Worker, tuple[dict[float, int], dict[float, int]]] = {}
        self._uncounted: dict[Worker, None] = {}

    def add(self, worker: Worker) -> None:
        self.workers[worker] = None
        self.touch(worker)
        self._resize(worker, 1)

    def remove(self, worker: Worker) -> None:
        del self.workers[worker]
        for index, touched in self._indexes.values():
            index.discard(worker)
            touched.pop(worker, None)
        self._uncounted.pop(worker, None)
        self._uncount(worker)
        self._resize(worker, -1)

    def touch(self, worker: Worker) -> None:
        self._uncounted[worker] = None
        for _, touched in self._indexes.values():
            touched[worker] = None

    def sorted_by(self, order: Order) -> SortedIndex[Worker]:
        if order not in self._indexes:
            self._indexes[order] = (SortedIndex(), dict(self.workers))
        index, touched = self._indexes[order]
        if touched:
            for worker in touched:
                index.set(worker, order(worker))
            touched.clear()
        return index

    def longest_besides(self, worker: Worker) -> int:
        if self.shortest == self.longest and len(self.workers) > 1:
            return self.longest
        return next((each.max_length for each in self.sorted_by(by_size) if each is not worker), 0)

    def totals(self) -> tuple[Counter[float], Counter[float]]:
        """The `runners` and the `holders` of all its workers."""
        for worker in self._uncounted:
            self._uncount(worker)
            counted = worker.runners.copy(), worker.holders.copy()
            for request in worker.reservations:  # a new request is as good as running
                for counts in counted if request.attempt is None else ():
                    counts[request.victim_priority] = counts.get(request.victim_priority, 0) + 1
            self._counted[worker] = counted
            self._runners.update(counted[0])
            self._holders.update(counted[1])
        self._uncounted.clear()
        return self._runners, self._holders

    def _uncount(self, worker: Worker) -> None:
        counted = self._counted.pop(worker, ({}, {}))
        for total, counts in zip((self._runners, self._holders), counted, strict=True):
            for priority, count in counts.items():
                total[priority] -= count
                if not total[priority]:
                    del total[priority]

    def _resize(self, worker: Worker, sign: int) -> None:
        spec = worker.spec
        self.slots += sign * spec.max_sequences
        self.kv_tokens += sign * spec.kv_blocks * spec.block_tokens
        self.host_tokens += (
            sign * worker.has_host_cache * spec.host_cache_room() * spec.block_tokens
        )
        if sizes := self.sorted_by(by_size):
            self.longest, self.shortest = sizes[0].max_length, sizes[-1].max_length
