"""One pass over the waiting requests, in order, that starts all that can start."""

from collections.abc import Collection
from heapq import heapify, heappop, heappush, nsmallest
from itertools import islice
from math import inf

from scheduler_svc.core import tuning
from scheduler_svc.core.placement import eligibility
from scheduler_svc.core.placement.bind import bind
from scheduler_svc.core.placement.eligibility import Eligible
from scheduler_svc.core.placement.filter import decode_is_full
from scheduler_svc.core.policies import Outlook, Policy
from scheduler_svc.core.preemption import quota
from scheduler_svc.core.queueing import intake, session_gate
from scheduler_svc.core.queueing.allocator import Allocator
from scheduler_svc.core.state.entities import Request, Reservation, Worker
from scheduler_svc.core.state.flows import Tenant
from scheduler_svc.core.state.lifecycle import WAITING, State
from scheduler_svc.core.state.reasons import Cause, Note, Wait
from scheduler_svc.core.state.request import Kind
from scheduler_svc.core.state.scheduler_state import SchedulerState
from scheduler_svc.core.state.waiting.queue import Queue


class Dispatcher:
    def __init__(self, state: SchedulerState, policy: Policy) -> None:
        self._state = state
        self._policy = policy
        self._next_review_s = -inf

    def run(self, changed: Collection[Worker]) -> None:
        state = self._state
        for worker in changed:
            if worker.reservations:
                self._bind_nominated(worker)
        if state.fleet.ready:
            state.update_overdue()
        if state.waiting or len(state.prefilling) > 1:
            queues = state.queues.for_pass(changed)
            if state.fleet.ready:
                self._review(queues)
            if state.waiting:
                _Pass(state, queues).run()

    def _bind_nominated(self, worker: Worker) -> None:
        """Starts the requests for which room has been freed."""
        owed_blocks = owed_slots = 0
        for request, reservation in list(worker.reservations.items()):
            blocks = worker.blocks_to_start(request, reservation.decodes)
            fits = (
                blocks <= max(0, worker.kv.free - owed_blocks)
                and worker.slots_used + owed_slots < worker.spec.max_sequences
            )
            if fits and request.state in WAITING:
                bind(self._state, request, worker, reservation.decodes)
            elif request.state is State.YIELDING or self._worth_waiting(worker, reservation):
                owed_blocks += reservation.blocks
                owed_slots += 1
            else:  # less came free than was counted on
                self._state.cancel_nomination(request)

    def _worth_waiting(self, worker: Worker, reservation: Reservation) -> bool:
        if self._state.now_s < reservation.made_s + tuning.RESERVATION_PATIENCE_S:
            return bool(worker.stopping)
        return any(attempt.awaits for attempt in worker.stopping)

    def _review(self, queues: Collection[Queue]) -> None:
        """Lets the policy reorder the prompts at the front."""
        state = self._state
        if state.now_s < self._next_review_s or not self._policy.reviews:
            return
        prompts = list(islice(state.prefilling, tuning.REVIEW_REQUESTS))
        if len(prompts) + state.waiting < 2:
            return
        prompts = [request for request in prompts if request.unfilled_tokens and not request.output]
        queues = [queue for queue in queues if not queue.has_kv]
        for queue in queues:
            front = queue.front(max(1, tuning.REVIEW_REQUESTS // len(queues)))
            prompts += [request for request in front if not request.output]
        if len(prompts) < 2:
            return
        pause_s = max(tuning.REVIEW_EVERY_S, tuning.REVIEW_S_A_REQUEST * len(prompts))
        self._next_review_s = state.now_s + pause_s
        for request, key in zip(prompts, self._policy.review(prompts, Outlook(state)), strict=True):
            if key != request.key:
                state.set_key(request, key)


class _Pass:
    """Offers room to the promoted, and then to the heads of all the queues, merged by rank.

    A request that cannot start keeps those after it from taking the room that it waits for. It
    blocks its own queue, unless there are workers that it cannot use.
    """

    def __init__(self, state: SchedulerState, queues: Collection[Queue]) -> None:
        self._state = state
        self._queues = queues
        self._allocator = Allocator(state, lambda each: state.queues.resumable[each] not in queues)
        self._blocked: set[Tenant | Kind] = set()  # tenants at their quotas, and kinds with no room
        self._passed: set[Request] = set()
        self._quota_closed_from: dict[Tenant, float] = {}  # by a promoted request, as a worker is
        self._deferred: Request | None = None  # the most urgent whose session waits

    def run(self) -> None:
        state, queues = self._state, list(self._queues)
        if promoted := state.queues.promoted:
            for request in nsmallest(tuning.LOOK_AHEAD_REQUESTS, promoted, key=Request.rank):
                if request in promoted:
                    self._offer(request)
        heads = [(head.rank(), index) for index, q in enumerate(queues) if (head := self._first(q))]
        heapify(heads)
        while heads and state.next.may_offer():
            _, index = heappop(heads)
            head = self._first(queues[index])
            if head and self._offer(head) and (head := self._first(queues[index])):
                heappush(heads, (head.rank(), index))

    def _first(self, queue: Queue) -> Request | None:
        # One that has its KV has its quota, and does not depend on its kind.
        return queue.first(() if queue.has_kv else self._blocked, self._passed)

    def _offer(self, request: Request) -> bool:
        """False means that it still waits, and so do those behind it."""
        state, attempt, tenant = self._state, request.attempt, request.flow.tenant
        if attempt:
            workers = eligibility.for_resuming(state, attempt)
        else:
            if request.turn is None:
                state.cache.begin_turn(request)
            workers = eligibility.for_prompt(state.fleet, request)
        if not workers or not request.limit:
            return self._nowhere_to_go(request)
        if attempt is None and (wait := self._session_wait(request)):
            state.note_wait(request, wait)
            return wait.cause is Cause.SESSION and state.defer(request)
        if tenant.settings.kv_quota_tokens and not (attempt or self._gets_quota(request)):
            self._hold_back_quota(request)
            state.note_wait(request, Wait(Cause.QUOTA))
            return True
        if attempt is None and decode_is_full(state, request, workers):
            wait = Wait(Cause.DECODE_SLOTS)
        else:
            wait = self._allocator.allocate(request, workers)
        if wait is None:
            return True
        state.note_wait(request, wait)
        if attempt is None and tenant.settings.kv_quota_tokens:
            self._hold_back_quota(request)
        in_queue = not (attempt or request.owner or request.promoted)
        return in_queue and self._pass_over(request, wait, workers)

    def _session_wait(self, request: Request) -> Wait | None:
        """Nothing less urgent begins while a session waits its turn."""
        first = self._deferred
        if first and request.urgency > first.urgency and not (request.promoted or request.started):
            return Wait(Cause.BEHIND, behind=first.ref())
        if not session_gate.must_wait(self._state, request):
            return None
        self._deferred = first or request
        return Wait(Cause.SESSION)

    def _gets_quota(self, request: Request) -> bool:
        state, tenant = self._state, request.flow.tenant
        if request.urgency >= self._quota_closed_from.get(tenant, inf):
            return False
        parked = state.queues.parked_behind(tenant)
        if not (parked and parked.rank() < request.rank()) and quota.make_room(state, request):
            return True
        if not state.next.retries:
            state.queues.park(request)
        return False

    def _hold_back_quota(self, request: Request) -> None:
        tenant = request.flow.tenant
        if request.promoted:
            closed_from = self._quota_closed_from.get(tenant, inf)
            self._quota_closed_from[tenant] = min(closed_from, request.preemptor_priority)
        else:
            self._blocked.add(tenant)

    def _pass_over(self, request: Request, wait: Wait, workers: Eligible) -> bool:
        """Whether those behind it may still fit, on a worker or in room that it cannot use."""
        if wait.cause is Cause.HEADROOM:
            self._blocked.add(request.kind)
            return True
        fleet = self._state.fleet
        whole = {group for group, least, _ in workers.subgroups if least <= group.shortest}
        others = [group.example for group in fleet.groups if group.prefills and group not in whole]
        usual = not fleet.draining and wait.cause not in (Cause.SUSPECT, Cause.PREFIX)
        if usual and not others:
            return False
        if usual and not any(worker.serves(request) for worker in others):
            self._blocked.add(request.kind)
        elif len(self._passed) < tuning.LOOK_AHEAD_REQUESTS:
            self._passed.add(request)
        else:
            return False
        return True

    def _nowhere_to_go(self, request: Request) -> bool:
        state, fleet = self._state, self._state.fleet
        if request.attempt:
            state.requeue(request, Note("no worker can take its KV"))
        elif not request.owner and (fleet.ready or (fleet.draining and request.output)):
            intake.set_aside(state, request)
        else:
            state.note_wait(request, Wait(Cause.NO_WORKER))
            return False
        return True
