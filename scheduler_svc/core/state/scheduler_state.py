"""The owner of the requests. Each method takes one through a change, and decides nothing.

It keeps the queues, the tenants, the overdue lane and the workers in agreement with that request.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count, repeat
from math import inf

from scheduler_svc.core import tuning
from scheduler_svc.core.messages import UpdateKind
from scheduler_svc.core.prediction.answer_lengths import AnswerLengths
from scheduler_svc.core.prediction.urgency import ExpectedUrgency
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.state.cache_state import CacheState
from scheduler_svc.core.state.entities import Attempt, Request, Reservation, Worker
from scheduler_svc.core.state.fleet import Fleet
from scheduler_svc.core.state.lifecycle import WAITING, State, is_legal
from scheduler_svc.core.state.plan import PlanBuilder
from scheduler_svc.core.state.reasons import Cause, Note, Preempted, Reason, Wait
from scheduler_svc.core.state.request import Key, Outcome
from scheduler_svc.core.state.tenants import Tenants
from scheduler_svc.core.state.view import Candidate, Score
from scheduler_svc.core.state.waiting.overdue import OverdueLane
from scheduler_svc.core.state.waiting.queues import WaitingQueues


class SchedulerState:
    def __init__(self, settings: CoreSettings, scores: Sequence[Score], ids: Iterator[int]) -> None:
        self.settings = settings
        self.scores = scores
        self.now_s = 0.0
        self.next = PlanBuilder()
        self.fleet = Fleet(settings, self.next.replan)
        self.cache = CacheState(settings, self.fleet, self.next, ids)
        self.queues = WaitingQueues()
        self.tenants = Tenants(settings)
        self.overdue = OverdueLane(settings)
        self.answers = AnswerLengths()
        self.urgency = ExpectedUrgency(settings)
        self.requests: dict[Request, None] = {}
        self.prefilling: dict[Request, None] = {}
        self.transfers: dict[Request, float] = {}  # with the time at which each is given up
        self.next_timeout_s = inf  # no later than the first of those
        self._patience: deque[tuple[float, Worker]] = deque()  # when reservations lose theirs
        self.waiting = 0
        self.preemptions = 0
        self._attempt_ids = ids
        self._serials = count()

    def reconfigure(self, settings: CoreSettings) -> None:
        self.settings = settings
        self.tenants.reconfigure(settings)
        self.overdue.reconfigure(settings)
        self.urgency.reconfigure(settings)
        self.queues.unpark_all()
        self.next.replan()

    # Arriving and ending

    def accept(self, request: Request, key_of: Callable[[Request], Key]) -> None:
        request.serial = next(self._serials)
        request.waited_s = max(0.0, self.now_s - request.arrival_s)
        self.requests[request] = None
        self.tenants.enter(request)
        self.urgency.observe(request.urgency, self.now_s)
        request.key = key_of(request)
        if request.owner:
            request.owner.own[request] = None
        request.wait = self._behind(request)
        request.record(self.now_s, request.wait)
        self.waiting += 1
        self._enqueue(request)

    def refuse(self, request: Request, outcome: Outcome, detail: str) -> None:
        request.state = State.ENDED
        request.record(self.now_s, None)
        self._announce_end(request, outcome, detail)

    def end(self, request: Request, outcome: Outcome, detail: str = "") -> None:
        self._detach(request)
        self.queues.unschedulable.pop(request, None)
        self.set_state(request, State.ENDED)
        self.overdue.discard(request)
        self.tenants.exit(request)
        self.cache.end_turn(request, self.now_s)
        self.urgency.observe(request.urgency, self.now_s)
        del self.requests[request]
        if request.owner:
            del request.owner.own[request]
        if outcome is Outcome.FINISHED:
            self.answers.observe(request.urgency, len(request.output))
        self._announce_end(request, outcome, detail)

    def _announce_end(self, request: Request, outcome: Outcome, detail: str) -> None:
        request.outcome, request.detail = outcome, detail
        self.next.plan.ended.append(request)
        self.next.replan()

    # Waiting

    def set_state(self, request: Request, state: State, reason: Reason | None = None) -> None:
        if not is_legal(request.state, state):
            raise AssertionError(f"{request.id} cannot go from {request.state} to {state}")
        self.queues.discard(request)
        self.waiting += (state in WAITING) - (request.state in WAITING)
        if state is State.PREFILLING:
            self.prefilling[request] = None
        elif request.state is State.PREFILLING:
            del self.prefilling[request]
        request.state = state
        request.wait = None
        request.record(self.now_s, reason)
        queued = state in WAITING and not (request.nominated or request.backpressured)
        if queued and (wait := self._behind(request)):
            self.note_wait(request, wait)
        self._enqueue(request)

    def note_wait(self, request: Request, wait: Wait, reason: Reason | None = None) -> None:
        """Only a new cause or a `reason` is recorded. A shortfall's size changes all the time."""
        if reason or request.wait is None or request.wait.cause is not wait.cause:
            request.record(self.now_s, reason or wait)
        request.wait = wait

    def set_key(self, request: Request, key: Key) -> None:
        with self._reordering(request):
            request.key = key

    def set_priority(self, request: Request, priority: int) -> None:
        request.record(self.now_s, Note(f"priority changed from {request.priority} to {priority}"))
        with self._reordering(request):
            self.tenants.change_priority(request, priority)

    def set_backpressured(self, request: Request, backpressured: bool) -> None:
        if backpressured:
            self.cancel_nomination(request)
        with self._reordering(request):
            request.backpressured = backpressured
            if backpressured:
                self.overdue.discard(request)
        self.next.replan()

    def set_unschedulable(self, request: Request, retry_s: float) -> None:
        with self._reordering(request):
            self.overdue.discard(request)
            self.queues.retry_at(request, retry_s)
        self.note_wait(request, Wait(Cause.NO_WORKER))

    def set_schedulable(self, request: Request) -> None:
        with self._reordering(request):
            del self.queues.unschedulable[request]

    def defer(self, request: Request) -> bool:
        """Moves it to the queue of sessions that wait. False: it was there already."""
        turn = request.turn
        if turn is None or turn.deferred:
            return False
        with self._reordering(request):
            turn.set_deferred(True)
        if turn.session.live == turn.session.deferred:
            self.cache.working_set.discard(turn.session)
        return True

    def set_limit(self, request: Request, limit: int) -> None:
        request.limit = limit

    def truncate(self, request: Request, longest: int) -> None:
        """Sets the limit of an opaque request. Whether it really fits is for its engine to say."""
        with self._reordering(request):
            prompt = max(1, min(request.prompt_tokens, longest - 1))
            if prompt < request.prompt_tokens:
                request.hash_blocks = None
            self.tenants.resize(request, prompt)
            request.limit = max(prompt + 1, min(longest, prompt + (request.max_tokens or longest)))
            del request.output[request.limit - prompt - 1 :]

    def pad_output(self, request: Request, tokens: int) -> None:
        """Lengthens the answer of an opaque request that waits."""
        with self._reordering(request):
            request.output.extend(repeat(0, tokens))

    def update_overdue(self) -> None:
        """Admits the longest waiters to the lane, and gives its members their due precedence."""
        lane = self.overdue
        if self.now_s < lane.rests_until_s:
            return
        lane.settle(self.now_s, self.fleet)
        while (next_in := lane.next_in()) and next_in[0] <= self.now_s:
            lane.add(request := next_in[1])
            self.time_wait(request)
            request.record(self.now_s, Note("overdue: it now has a part of the overdue share"))
        for request, *flags in lane.changes():
            with self._reordering(request):
                request.protected, request.promoted, request.escalated = flags

    def time_wait(self, request: Request) -> None:
        """Starts or stops the clock towards `max_wait_s`, as the request now waits or not."""
        attempt = request.attempt
        waits = request.state in WAITING or bool(attempt and attempt.worker.is_idle(attempt))
        exempt = request.in_lane or request.backpressured or request in self.queues.unschedulable
        self.overdue.track(request, waits and not exempt, self.now_s)

    def _behind(self, request: Request) -> Wait | None:
        """A pass over the queues gives a reason only to those at their fronts."""
        first = self.queues.queue_for(request).first()
        ahead = first is not None and first.rank() < request.rank()
        return Wait(Cause.BEHIND, behind=first.ref()) if first and ahead else None

    @contextmanager
    def _reordering(self, request: Request) -> Iterator[None]:
        """Wraps any change to what its rank depends on, or to where it belongs."""
        self.queues.discard(request)
        yield
        if request.attempt:
            request.attempt.worker.reindex(request.attempt)
        self._enqueue(request)

    def _enqueue(self, request: Request) -> None:
        """Puts it in the queue that it now belongs in, if any."""
        self.time_wait(request)
        if request.flow.tenant.settings.kv_quota_tokens and self.queues.unpark(request.flow.tenant):
            self.next.replan()
        if request.nominated:
            self.fleet.touch(request.nominated)
        if request.state not in WAITING or request.nominated:
            return
        self.next.replan()
        if here := request.attempt.worker if request.attempt else request.owner:
            self.fleet.touch(here)
        if request.promoted:
            self.queues.add_promoted(request)
        elif not (request.backpressured or request in self.queues.unschedulable):
            self.queues.add(request)

    # Room that is being freed for a request

    def nominate(self, request: Request, candidate: Candidate) -> None:
        self.queues.discard(request)
        request.nominated = candidate.worker
        self.tenants.charge(request, True)
        reservation = Reservation(candidate.blocks, candidate.decodes, self.now_s)
        candidate.worker.reserve(request, reservation)
        self._patience.append((self.now_s + tuning.RESERVATION_PATIENCE_S, candidate.worker))

    def check_patience(self) -> float:
        """Has the reservations that have lost it looked at. Returns when the next one will."""
        while self._patience:
            at_s, worker = self._patience[0]
            if worker.reservations and at_s > self.now_s:
                return at_s
            self._patience.popleft()
            if worker.reservations:
                self.fleet.touch(worker)
                self.next.replan()
        return inf

    def cancel_nomination(self, request: Request) -> None:
        if not request.nominated:
            return
        with self._reordering(request):
            self._unreserve(request)
            self.tenants.charge(request, request.attempt is not None)
            if request.attempt:  # it was to move, and now stays
                request.attempt.worker.set_leaving(request.attempt, False)
            if request.state is State.YIELDING:
                self.next.replan()

    def _unreserve(self, request: Request) -> None:
        if request.nominated:
            request.nominated.unreserve(request)
            request.nominated = None

    # Running

    def attach(self, request: Request, worker: Worker, decodes: bool) -> Attempt:
        """Its attempt on that worker. If it had its KV on another, that becomes its `source`."""
        self._unreserve(request)
        self.tenants.start(request)
        if request.turn and request.turn.session.proven:
            request.turn.set_deferred(False)
            self.cache.working_set.add(request.turn.session, request.length)
        if decodes:
            request.limit = min(request.limit, worker.max_length)
        self.tenants.charge(request, True)
        if request.attempt is None or request.attempt.worker is not worker:
            attempt = worker.place(next(self._attempt_ids), request, decodes, self.now_s)
            attempt.waited_s = self.overdue.waited_s(request, self.now_s)
            request.attempt, request.source = attempt, request.attempt
        return request.attempt

    def begin_answer(self, attempt: Attempt, cached_tokens: int) -> None:
        """Notes the first output that this scheduler has of a request."""
        request = attempt.request
        written = max(0, len(request.output) - 1)
        request.first_token_s = self.now_s
        request.cached_tokens = min(request.prompt_tokens, cached_tokens)
        request.tpot_origin_s = self.now_s - request.tpot_slo_ms / 1e3 * written
        request.weights = attempt.worker.spec.weights
        self.next.plan.began.append(request)

    def tie(self, attempt: Attempt) -> None:
        """A passthrough has output, so it can no longer be started again."""
        if not (request := attempt.request).tied:
            with self._reordering(request):
                request.tied, request.pinned = True, not attempt.worker.spec.can_evict

    def set_whole(self, request: Request) -> None:
        with self._reordering(request):
            request.whole = True

    def correct_prompt(self, attempt: Attempt, prompt_tokens: int) -> None:
        """A passthrough's server has said how long its prompt really is."""
        request, longest = attempt.request, attempt.worker.max_length
        prompt = max(1, min(prompt_tokens, longest - len(request.output) - 1))
        if attempt.prefilled:
            request.flow.serve(max(0, prompt - request.prompt_tokens))
        attempt.ordered += prompt - request.prompt_tokens
        with self._reordering(request):
            request.prompt_tokens = prompt
            wanted = max(request.max_tokens or longest, len(request.output) + 1)
            request.limit = min(longest, prompt + wanted)
            attempt.granted, attempt.renew_at = min(attempt.granted, request.limit - 1), -1
        self.tenants.charge(request, True)

    def begin_transfer(self, request: Request, timeout_s: float) -> None:
        self.transfers[request] = self.now_s + timeout_s
        self.next_timeout_s = min(self.next_timeout_s, self.now_s + timeout_s)

    def fail_late_transfers(self) -> None:
        if self.now_s >= self.next_timeout_s:
            for request in [each for each, at_s in self.transfers.items() if at_s <= self.now_s]:
                self.fail_transfer(request, "its transfer timed out")
            self.next_timeout_s = min(self.transfers.values(), default=inf)

    def end_transfer(self, request: Request) -> None:
        assert request.source
        self.release(request.source)
        request.source, request.failed_transfers = None, 0
        del self.transfers[request]

    def fail_transfer(self, request: Request, why: str) -> None:
        request.failed_transfers += 1
        self.requeue(request, Note(why))

    def cancel_transfer(self, request: Request, reason: Reason) -> None:
        assert request.attempt and request.source
        if not request.source.worker.stepped:  # its ticket may be spent
            self.requeue(request, reason)
            return
        del self.transfers[request]
        self.release(request.attempt)
        request.attempt, request.source = request.source, None
        request.attempt.worker.set_leaving(request.attempt, False)
        self.set_state(request, State.PAUSED, reason)

    # Giving up room

    def count_preemption(self, victim: Request, reason: Preempted) -> Preempted:
        victim.preemptions += 1
        victim.yielded_at_tokens = len(victim.output)
        self.preemptions += 1
        self.next.plan.preempted.append((victim, reason))
        return reason

    def count_death(self, request: Request) -> None:
        """Its worker died while running it."""
        progressed = len(request.output) > request.died_at_tokens + 1
        request.deaths = 1 if progressed else request.deaths + 1
        request.died_at_tokens = len(request.output)

    def requeue(self, request: Request, reason: Reason | None = None) -> None:
        """Gives up whatever KV it has. Its tokens, and its place in the order, are kept."""
        if request.tied:
            why = f"{reason or 'it lost its KV'}, and a passthrough cannot be resumed"
            self.end(request, Outcome.CUT_OFF, f"{why}: send it again from the start")
            return
        if request.attempt:
            self._count_lost_work(request.attempt)
        self._detach(request)
        self.tenants.charge(request, False)
        self.set_state(request, State.QUEUED, reason)

    def release(self, attempt: Attempt) -> None:
        """Orders it released, unless it is gone or going."""
        if attempt.id in attempt.worker.attempts and not attempt.released:
            attempt.worker.order(attempt, UpdateKind.RELEASED)

    def lose(self, attempt: Attempt) -> None:
        """Its worker has released it, as ordered or not."""
        request, ordered = attempt.request, attempt.released
        attempt.worker.close(attempt)
        if attempt.current or request.source is attempt:
            self.requeue(request, None if ordered else Note(f"{attempt.worker.name} evicted it"))

    def _count_lost_work(self, attempt: Attempt) -> None:
        """It is waste, it is charged to the tenant's share, and its time counts as waiting."""
        request, worker = attempt.request, attempt.worker
        self.next.plan.wasted_tokens += request.kv_tokens + attempt.unseen_tokens(self.now_s)
        request.flow.serve(worker.unreported_tokens(attempt, self.now_s))
        self.overdue.track(request, False, self.now_s)
        if len(request.output) > attempt.started_at_tokens or request.source:
            request.waited_s += worker.timing.prefill_ms(0, request.length) / 1e3
        else:
            ran_s = self.now_s - attempt.started_s
            request.waited_s = max(request.waited_s, attempt.waited_s + ran_s)

    def _detach(self, request: Request) -> None:
        self.queues.discard(request)
        self._unreserve(request)
        self.transfers.pop(request, None)
        for attempt in (request.attempt, request.source):
            if attempt:
                self.release(attempt)
        request.attempt = request.source = None
        if request.turn:
            request.turn.set_resident(False)
