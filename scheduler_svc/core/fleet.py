"""The workers of one model, and which of them may take a request."""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

from scheduler_svc.core.messages import ORDINARY, Feature, Incompatible, Role
from scheduler_svc.core.queue import Queue
from scheduler_svc.core.request import Request
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.worker import Attempt, Health, Worker

_HOPELESS_TRANSFERS = 2


class Reach(NamedTuple):
    """The longest that some worker could prefill, and that some worker could decode."""

    prompt: int = 0
    sequence: int = 0


class Fleet:
    def __init__(self, settings: CoreSettings) -> None:
        self._lending = settings.lending
        self._moving = settings.preemption_mode in ("auto", "move")
        # For each worker, the waiting requests whose KV it holds.
        self.parked: dict[Worker, Queue] = {}
        self.brought: dict[Worker, Queue] = {}  # and its own requests that wait for leave to run
        self.healthy: list[Worker] = []
        self.prefillers: set[Worker] = set()  # among the healthy
        self.draining = False
        self.ready = False
        self._shortest = 0
        self._usual: dict[Worker, bool] | None = None  # `for_prompt` of any ordinary request
        # The most of any worker seen, gone or not: one that left may well come back.
        self.context_tokens = 0
        self.encoder_tokens = 0
        self._reach: dict[frozenset[Feature], Reach] = {}  # for every subset of their features

    def __iter__(self) -> Iterator[Worker]:
        return iter(self.parked)

    def __contains__(self, worker: Worker) -> bool:
        return worker in self.parked

    def add(self, worker: Worker) -> None:
        spec = worker.spec
        for other in self:
            if other.spec.weights == spec.weights and other.spec.block_tokens != spec.block_tokens:
                raise Incompatible(
                    f"{spec.name} has blocks of {spec.block_tokens} tokens and {other.name} of "
                    f"{other.spec.block_tokens}: give all workers of a model one --block-tokens"
                )
        self.parked[worker], self.brought[worker] = Queue(), Queue()
        self.context_tokens = max(self.context_tokens, spec.context_tokens)
        if self._prefills(worker):
            self.encoder_tokens = max(self.encoder_tokens, spec.encoder_tokens)
        for size in range(len(spec.features) + 1):
            for needs in map(frozenset, combinations(spec.features, size)):
                prompt, sequence = self.reach(needs)
                self._reach[needs] = Reach(
                    max(prompt, worker.max_length * self._prefills(worker)),
                    max(sequence, worker.max_length * self._decodes(worker)),
                )
        self._refresh()

    def remove(self, worker: Worker) -> None:
        del self.parked[worker], self.brought[worker]
        self._refresh()

    def set_health(self, worker: Worker, health: Health) -> None:
        worker.health = health
        self._refresh()

    def reach(self, needs: frozenset[Feature] = frozenset()) -> Reach:
        """Of the workers that offer all of `needs`."""
        return self._reach.get(needs, Reach())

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
        if home := request.home:
            return {} if home.health is Health.STALLED else {home: True}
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
        if found and request.failed_transfers < _HOPELESS_TRANSFERS:
            return found
        # What no pair of workers can serve, or hand over, runs whole wherever it can.
        last_resorts = decoders if decoders and self.ready else self._draining_for(request)
        return {worker: True for worker in last_resorts if _can_prefill(worker, request)} or found

    def destinations(self, attempt: Attempt) -> list[Worker]:
        """The other workers to which its KV could move."""
        home = attempt.worker
        decoders = self.decoders(attempt.request, home.spec.weights)
        return [worker for worker in decoders if _linked(home, worker)]

    def for_parked(self, attempt: Attempt) -> dict[Worker, bool]:
        """Like `for_prompt`, for a request that has KV on some worker."""
        home, request = attempt.worker, attempt.request
        if not attempt.filled or attempt.host_blocks:
            return {home: attempt.decodes}
        others = self.destinations(attempt)
        if not self.may_stay(attempt) or (home.health is Health.DRAINING and others):
            return dict.fromkeys(others, True)
        if request.failed_transfers or (attempt.decodes and not self._moving):
            return {home: True}
        return dict.fromkeys([home, *others], True)

    def may_stay(self, attempt: Attempt) -> bool:
        """Whether it could decode to its end where it is."""
        home = attempt.worker
        if home.spec.self_paced:
            return attempt.decodes
        allowed = attempt.decodes or self._decodes(home) or home.health is Health.DRAINING
        return allowed and attempt.request.least_length <= home.max_length

    def _draining_for(self, request: Request) -> list[Worker]:
        """An answer whose weights are being retired ends where it began."""
        if not request.output or self.decoders(request, request.weights):
            return []
        return [
            worker
            for worker in self
            if worker.health is Health.DRAINING
            and not worker.drain_done
            and request.least_length <= worker.max_length
        ]

    def _prefills(self, worker: Worker) -> bool:
        return worker.role is not Role.DECODE or self._lends(worker)

    def _decodes(self, worker: Worker) -> bool:
        return worker.role is not Role.PREFILL or self._lends(worker)

    def _lends(self, worker: Worker) -> bool:
        return self._lending and worker.spec.can_lend and not worker.spec.self_paced

    def _refresh(self) -> None:
        self.healthy = [worker for worker in self if worker.health is Health.HEALTHY]
        self._shortest = min((worker.max_length for worker in self.healthy), default=0)
        self._usual = None
        self.prefillers = set(filter(self._prefills, self.healthy))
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
        and source.spec.self_paced == destination.spec.self_paced
        and source.spec.weights == destination.spec.weights
    )


def _can_prefill(worker: Worker, request: Request) -> bool:
    return (
        request.length <= worker.max_length
        and worker.serves(request)
        and request.weights in ("", worker.spec.weights)
        and all(len(span) <= worker.spec.encoder_tokens for span in request.encoder_spans)
    )
