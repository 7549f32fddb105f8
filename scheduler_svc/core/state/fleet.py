"""The workers of one model, in groups, and which of them have changed."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

from scheduler_svc.core.cache.prefix_index import PrefixIndex
from scheduler_svc.core.messages import Feature, Incompatible, Role
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.state.entities import Attempt, Health, Worker
from scheduler_svc.core.state.worker_group import WorkerGroup, likeness


class Capacity(NamedTuple):
    prefillers: int = 0
    slots: int = 0
    kv_tokens: int = 0


class MaxLengths(NamedTuple):
    """The longest that some worker could prefill, and that some worker could decode."""

    prompt: int = 0
    sequence: int = 0


class Fleet:
    def __init__(self, settings: CoreSettings, replan: Callable[[], None]) -> None:
        self._replan = replan
        self._lending = settings.lending
        self._workers: dict[Worker, None] = {}
        self._by_weights: dict[str, dict[Worker, None]] = {}
        self._groups: dict[Hashable, WorkerGroup] = {}
        self.touched: dict[Worker, None] = {}  # since a plan last visited them
        self.prefixes = PrefixIndex[Worker]()
        self.healthy: list[Worker] = []
        self.draining: dict[Worker, None] = {}
        # Of the healthy.
        self.groups: list[WorkerGroup] = []
        self.group_of: dict[Worker, WorkerGroup] = {}
        self.capacity = Capacity()
        self.lending = False  # it is on, and some worker allows it
        self.ready = False
        # The most of any worker seen, gone or not: one that left may well come back.
        self.context_tokens = 0
        self.encoder_tokens = 0
        self._max_lengths: dict[frozenset[Feature], MaxLengths] = {}  # by subsets of features

    def __iter__(self) -> Iterator[Worker]:
        return iter(self._workers)

    def __contains__(self, worker: Worker) -> bool:
        return worker in self._workers

    def __len__(self) -> int:
        return len(self._workers)

    def add(self, worker: Worker) -> None:
        spec = worker.spec
        peers = self._by_weights.setdefault(spec.weights, {})
        if (other := next(iter(peers), worker)).spec.block_tokens != spec.block_tokens:
            worker.kv.clear()
            worker.host.kv.clear()
            raise Incompatible(
                f"{spec.name} has blocks of {spec.block_tokens} tokens and {other.name} of "
                f"{other.spec.block_tokens}: give all workers of a model one --block-tokens"
            )
        self._workers[worker] = peers[worker] = None
        self.context_tokens = max(self.context_tokens, spec.context_tokens)
        if self.prefills(worker):
            self.encoder_tokens = max(self.encoder_tokens, spec.encoder_tokens)
        for size in range(len(spec.features) + 1):
            for needs in map(frozenset, combinations(spec.features, size)):
                prompt, sequence = self.max_lengths(needs)
                self._max_lengths[needs] = MaxLengths(
                    max(prompt, worker.max_length * self.prefills(worker)),
                    max(sequence, worker.max_length * self.decodes(worker)),
                )
        self.set_health(worker, Health.HEALTHY)

    def remove(self, worker: Worker) -> None:
        peers = self._by_weights[worker.spec.weights]
        del self._workers[worker], peers[worker]
        if not peers:
            del self._by_weights[worker.spec.weights]
        self.touched.pop(worker, None)
        self._unfile(worker)
        self._refresh()

    def set_health(self, worker: Worker, health: Health) -> None:
        self._unfile(worker)
        worker.health = health
        if health is Health.DRAINING:
            self.draining[worker] = None
        elif health is Health.HEALTHY:
            if (key := likeness(worker)) not in self._groups:
                self._groups[key] = WorkerGroup(worker, self.prefills(worker), self.decodes(worker))
            self.group_of[worker] = self._groups[key]
            self._groups[key].add(worker)
            self.healthy.append(worker)
        self.touch(worker)
        self._refresh()

    def set_max_sequences(self, worker: Worker, max_sequences: int) -> None:
        self._unfile(worker)
        worker.spec = replace(worker.spec, max_sequences=max_sequences)
        self.set_health(worker, worker.health)

    def touch(self, worker: Worker) -> None:
        """Its load has changed, so the next plan visits it."""
        self.touched[worker] = None
        if group := self.group_of.get(worker):
            group.touch(worker)

    def take_touched(self) -> dict[Worker, None]:
        touched, self.touched = self.touched, {}
        return touched

    def max_lengths(self, needs: frozenset[Feature] = frozenset()) -> MaxLengths:
        """Of the workers that offer all of `needs`."""
        return self._max_lengths.get(needs, _NO_LENGTHS)

    @property
    def sizes_known(self) -> bool:
        return all(self.max_lengths())

    def may_stay(self, attempt: Attempt) -> bool:
        """Whether it could decode to its end where it is."""
        here = attempt.worker
        if not here.stepped:
            return attempt.decodes
        allowed = attempt.decodes or self.decodes(here) or here.health is Health.DRAINING
        return allowed and attempt.request.least_length <= here.max_length

    def prefills(self, worker: Worker) -> bool:
        return worker.role is not Role.DECODE or self._lends(worker)

    def decodes(self, worker: Worker) -> bool:
        return worker.role is not Role.PREFILL or self._lends(worker)

    def _lends(self, worker: Worker) -> bool:
        return self._lending and worker.spec.can_lend and worker.stepped

    def _unfile(self, worker: Worker) -> None:
        self.draining.pop(worker, None)
        if group := self.group_of.pop(worker, None):
            self.healthy.remove(worker)
            group.remove(worker)
            if not group.workers:
                del self._groups[likeness(worker)]

    def _refresh(self) -> None:
        groups = self.groups = list(self._groups.values())
        self.capacity = Capacity(
            sum(len(group.workers) for group in groups if group.prefills),
            sum(group.slots for group in groups),
            sum(group.kv_tokens for group in groups),
        )
        self.lending = self._lending and any(group.example.spec.can_lend for group in groups)
        links = {group.example.link for group in groups if group.decodes} - {None}
        self.ready = any(g.prefills and (g.decodes or g.example.link in links) for g in groups)
        self._replan()


_NO_LENGTHS = MaxLengths()
