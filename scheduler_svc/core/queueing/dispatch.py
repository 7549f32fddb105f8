"""One pass over the waiting requests, in order, that starts all that can start."""

from heapq import heapify, heappop, heappush
from math import inf

from scheduler_svc.core import tuning
from scheduler_svc.core.placement.bind import bind
from scheduler_svc.core.placement.filter import decode_is_full
from scheduler_svc.core.policies import Outlook, Policy
from scheduler_svc.core.preemption import quota
from scheduler_svc.core.queueing import intake
from scheduler_svc.core.queueing.allocator import Allocator
from scheduler_svc.core.state.entities import Request, Reservation, Worker
from scheduler_svc.core.state.flows import Tenant
from scheduler_svc.core.state.lifecycle import WAITING, State
from scheduler_svc.core.state.queues import Queue
from scheduler_svc.core.state.reasons import Cause, Note, Wait
from scheduler_svc.core.state.request import Kind
from scheduler_svc.core.state.scheduler_state import SchedulerState


class Dispatcher:
    def __init__(self, state: SchedulerState, policy: Policy) -> None:
        self._state = state
        self._policy = policy
        self._next_review_s = -inf

    def run(self) -> None:
        state = self._state
        for worker in state.fleet:
            if worker.reservations:
                self._bind_nominated(worker)
        if state.fleet.ready:
            state.update_overdue()
            self._review()
        if state.waiting:
            _Pass(state).run()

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

    def _review(self) -> None:
        """Lets the policy reorder the prompts at the front."""
        state = self._state
        if state.now_s < self._next_review_s or not self._policy.reviews:
            return
        prompts = [attempt.request for worker in state.fleet for attempt in worker.prefilling]
        if len(prompts) + state.waiting < 2:
            return
        prompts = [request for request in prompts if request.unfilled_tokens and not request.output]
        queues = [queue for queue in (state.queues.new, *state.queues.own.values()) if queue]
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

    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self._allocator = Allocator(state)
        self._blocked: set[Tenant | Kind] = set()  # tenants at their quotas, and kinds with no room
        self._passed: set[Request] = set()
        self._quota_closed_from: dict[Tenant, float] = {}  # by a promoted request, as a worker is

    def run(self) -> None:
        promoted = (r for r in self._state.overdue.members if r.promoted and r.state in WAITING)
        for request in sorted(promoted, key=Request.rank):
            if request.state in WAITING and not request.nominated:
                self._offer(request)
        waiting = self._state.queues
        every = (waiting.new, waiting.recompute, *waiting.resumable.values(), *waiting.own.values())
        queues = [queue for queue in every if queue]
        heads = [(head.rank(), index) for index, q in enumerate(queues) if (head := self._first(q))]
        heapify(heads)
        while heads:
            _, index = heappop(heads)
            head = self._first(queues[index])
            if head and self._offer(head) and (head := self._first(queues[index])):
                heappush(heads, (head.rank(), index))

    def _first(self, queue: Queue) -> Request | None:
        # One that has its KV has its quota, and does not depend on its kind.
        exempt = not self._blocked or queue in self._state.queues.resumable.values()
        return queue.first(() if exempt else self._blocked, self._passed)

    def _offer(self, request: Request) -> bool:
        """False means that it still waits, and so do those behind it."""
        state, attempt, tenant = self._state, request.attempt, request.flow.tenant
        workers = state.fleet.for_resuming(attempt) if attempt else state.fleet.for_prompt(request)
        if not workers or not request.limit:
            return self._nowhere_to_go(request)
        closed = request.urgency >= self._quota_closed_from.get(tenant, inf) and not attempt
        if closed or not quota.make_room(state, request):
            self._hold_back_quota(request)
            state.note_wait(request, Wait(Cause.QUOTA))
            return True
        hands_off = attempt is None and not any(workers.values())
        if hands_off and decode_is_full(state, request):
            wait: Wait | None = Wait(Cause.DECODE_SLOTS)
        else:
            wait = self._allocator.allocate(request, workers)
        if wait is None:
            return True
        state.note_wait(request, wait)
        if attempt is None and tenant.settings.kv_quota_tokens:
            self._hold_back_quota(request)
        in_queue = not (attempt or request.owner or request.promoted)
        return in_queue and self._pass_over(request, wait, workers)

    def _hold_back_quota(self, request: Request) -> None:
        tenant = request.flow.tenant
        if request.promoted:
            closed_from = self._quota_closed_from.get(tenant, inf)
            self._quota_closed_from[tenant] = min(closed_from, request.preemptor_priority)
        else:
            self._blocked.add(tenant)

    def _pass_over(self, request: Request, wait: Wait, workers: dict[Worker, bool]) -> bool:
        """Whether those behind it may still fit, on a worker that it cannot use."""
        fleet = self._state.fleet
        others = fleet.prefillers - workers.keys()
        usual = not fleet.draining and wait.cause is not Cause.SUSPECT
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
