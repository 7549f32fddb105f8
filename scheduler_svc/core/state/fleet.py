"""The workers of one model, and which of them may take a request."""

from collections.abc import Callable, Iterator
from itertools import combinations
from typing import NamedTuple

from scheduler_svc.core import tuning
from scheduler_svc.core.messages import ORDINARY, Feature, Incompatible, Role
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.state.entities import Attempt, Health, Request, Worker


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
        self._moving = settings.preemption_mode in ("auto", "move")
        self._workers: dict[Worker, None] = {}
        self.healthy: list[Worker] = []
        self.capacity = Capacity()  # of the healthy
        self.prefillers: set[Worker] = set()  # among the healthy
        self.draining = False
        self.lending = False  # it is on, and some worker allows it
        self.ready = False
        self._shortest = 0
        self._usual: dict[Worker, bool] | None = None  # `for_prompt` of any ordinary request
        # The most of any worker seen, gone or not: one that left may well come back.
        self.context_tokens = 0
        self.encoder_tokens = 0
        self._max_lengths: dict[
            frozenset[Feature], MaxLengths
        ] = {}  # for every subset of their features

    def __iter__(self) -> Iterator[Worker]:
        return iter(self._workers)

    def __contains__(self, worker: Worker) -> bool:
        return worker in self._workers

    def __len__(self) -> int:
        return len(self._workers)

    def add(self, worker: Worker) -> None:
        spec = worker.spec
        for other in self:
            if other.spec.weights == spec.weights and other.spec.block_tokens != spec.block_tokens:
                raise Incompatible(
                    f"{spec.name} has blocks of {spec.block_tokens} tokens and {other.name} of "
                    f"{other.spec.block_tokens}: give all workers of a model one --block-tokens"
                )
        self._workers[worker] = None
        self.context_tokens = max(self.context_tokens, spec.context_tokens)
        if self._prefills(worker):
            self.encoder_tokens = max(self.encoder_tokens, spec.encoder_tokens)
        for size in range(len(spec.features) + 1):
            for needs in map(frozenset, combinations(spec.features, size)):
                prompt, sequence = self.max_lengths(needs)
                self._max_lengths[needs] = MaxLengths(
                    max(prompt, worker.max_length * self._prefills(worker)),
                    max(sequence, worker.max_length * self._decodes(worker)),
                )
        self._refresh()

    def remove(self, worker: Worker) -> None:
        del self._workers[worker]
        self._refresh()

    def set_health(self, worker: Worker, health: Health) -> None:
        worker.health = health
        self._refresh()

    def max_lengths(self, needs: frozenset[Feature] = frozenset()) -> MaxLengths:
        """Of the workers that offer all of `needs`."""
        return self._max_lengths.get(needs, MaxLengths())

    @property
    def sizes_known(self) -> bool:
        return all(self.max_lengths())

    def only_other_weights_fit(self, request: Request) -> bool:
        return bool(self.decoders(request, "")) and not self.decoders(request, request.weights)

    def decoders(self, request: Request, weights: str) -> list[Worker]:
        """The healthy workers that could write the whole of its answer."""
        return [
            worker
            for worker in self.healthy
            if self._decodes(worker)
            and request.least_length <= worker.max_length
            and worker.serves(request)
            and weights in ("", worker.spec.weights)
        ]

    def for_prompt(self, request: Request) -> dict[Worker, bool]:
        """Where it could be prefilled, and for each worker whether it would decode there too."""
        if owner := request.owner:
            return {} if owner.health is Health.STALLED else {owner: True}
        fits_all = request.length < request.least_length <= self._shortest
        plain = request.needs == ORDINARY and not (
            request.encoder_spans or request.failed_transfers
        )
        if request.weights or request.output or not (plain and fits_all):
            return self._for_prompt(request)
        if self._usual is None:
            self._usual = self._for_prompt(request)
        return self._usual

    def _for_prompt(self, request: Request) -> dict[Worker, bool]:
        decoders = self.decoders(request, request.weights)
        found: dict[Worker, bool] = {}
        for worker in self.healthy:
            if not (self._prefills(worker) and _can_prefill(worker, request)):
                continue
            peers = [other for other in decoders if _linked(worker, other)]
            hands_off = any(other.role is not Role.PREFILL for other in peers)
            if worker in decoders and (worker.role is not Role.PREFILL or not hands_off):
                found[worker] = True
            elif peers:
                found[worker] = False
        if found and request.failed_transfers < tuning.HOPELESS_TRANSFERS:
            return found
        # What no pair of workers can serve, or hand over, runs whole wherever it can.
        last_resorts = decoders if decoders and self.ready else self._draining_for(request)
        return {worker: True for worker in last_resorts if _can_prefill(worker, request)} or found

    def destinations(self, attempt: Attempt) -> list[Worker]:
        """The other workers to which its KV could move."""
        here = attempt.worker
        decoders = self.decoders(attempt.request, here.spec.weights)
        return [worker for worker in decoders if _linked(here, worker)]

    def for_resuming(self, attempt: Attempt) -> dict[Worker, bool]:
        """Like `for_prompt`, for a request that has KV on some worker."""
        here, request = attempt.worker, attempt.request
        if not attempt.prefilled or attempt.host_blocks:
            return {here: attempt.decodes}
        others = self.destinations(attempt)
        if not self.may_stay(attempt) or (here.health is Health.DRAINING and others):
            return dict.fromkeys(others, True)
        if request.failed_transfers or (attempt.decodes and not self._moving):
            return {here: True}
        return dict.fromkeys([here, *others], True)

    def may_stay(self, attempt: Attempt) -> bool:
        """Whether it could decode to its end where it is."""
        here = attempt.worker
        if not here.stepped:
            return attempt.decodes
        allowed = attempt.decodes or self._decodes(here) or here.health is Health.DRAINING
        return allowed and attempt.request.least_length <= here.max_length

    def _draining_for(self, request: Request) -> list[Worker]:
        """An answer whose weights are being retired ends where it began."""
        if not request.output or self.decoders(request, request.weights):
            return []
        return [
            worker
            for worker in self
            if worker.health is Health.DRAINING
            and not worker.drained
            and request.least_length <= worker.max_length
        ]

    def _prefills(self, worker: Worker) -> bool:
        return worker.role is not Role.DECODE or self._lends(worker)

    def _decodes(self, worker: Worker) -> bool:
        return worker.role is not Role.PREFILL or self._lends(worker)

    def _lends(self, worker: Worker) -> bool:
        return self._lending and worker.spec.can_lend and worker.stepped

    def _refresh(self) -> None:
        self.healthy = [worker for worker in self if worker.health is Health.HEALTHY]
        self._shortest = min((worker.max_length for worker in self.healthy), default=0)
        self.prefillers = set(filter(self._prefills, self.healthy))
        specs = [worker.spec for worker in self.healthy]
        slots = sum(spec.max_sequences for spec in specs)
        kv_tokens = sum(spec.kv_blocks * spec.block_tokens for spec in specs)
        self.capacity = Capacity(len(self.prefillers), slots, kv_tokens)
        self.lending = self._lending and any(spec.can_lend for spec in specs)
        self._usual = None
        self._replan()
        self.draining = any(worker.health is Health.DRAINING for worker in self)
        self.ready = any(
            first is second or _linked(first, second)
            for first in filter(self._prefills, self.healthy)
            for second in filter(self._decodes, self.healthy)
        )


def _linked(source: Worker, destination: Worker) -> bool:
    """Whether KV can move between them. It never crosses from one set of weights to another."""
    return (
        source is not destination
        and source.spec.can_transfer
        and destination.spec.can_transfer
        and source.stepped == destination.stepped
        and source.spec.weights == destination.spec.weights
    )


def _can_prefill(worker: Worker, request: Request) -> bool:
    return (
        request.length <= worker.max_length
        and worker.serves(request)
        and request.weights in ("", worker.spec.weights)
        and all(len(span) <= worker.spec.encoder_tokens for span in request.encoder_spans)
    )
