"""One pass over the waiting requests, in order, that starts all that can start."""

from collections import defaultdict
from heapq import heapify, heappop, heappush
from math import inf

from scheduler_svc.core import admission, intake, placement, victims
from scheduler_svc.core.admission import Kept
from scheduler_svc.core.books import CLAIM_PATIENCE_S, Books
from scheduler_svc.core.placement import Option
from scheduler_svc.core.preemption import preempt, preempt_for_quota
from scheduler_svc.core.queue import Queue
from scheduler_svc.core.reasons import Cause, Displaced, Note, Wait
from scheduler_svc.core.request import Request
from scheduler_svc.core.starting import blocks_to_start, start
from scheduler_svc.core.states import WAITING, State
from scheduler_svc.core.tenants import Tenant
from scheduler_svc.core.worker import Claim, Worker

# A policy may reorder this many requests at the front. The more it is shown, the longer until it
# is asked again, so the cost of a decision stays the same however long the queue is.
REVIEW_WINDOW = 1024
_REVIEW_EVERY_S = 0.01
_REVIEW_S_A_REQUEST = 0.0004

_LOOK_AHEAD = 16


def dispatch(books: Books) -> None:
    for worker in books.fleet:
        if worker.claims:
            _settle_claims(books, worker)
    if books.fleet.ready:
        _admit_to_lane(books)
        _review(books)
    if books.waiting:
        _Pass(books).run()


def _settle_claims(books: Books, worker: Worker) -> None:
    """Starts the requests for which room has been freed."""
    owed_blocks = owed_slots = 0
    for request, claim in list(worker.claims.items()):
        blocks = blocks_to_start(books.settings, request, worker, claim.decodes)
        fits = (
            blocks <= max(0, worker.kv.free - owed_blocks)
            and worker.slots_used + owed_slots < worker.spec.max_sequences
        )
        if fits and request.state in WAITING:
            start(books, request, worker, claim.decodes)
        elif request.state is State.YIELDING or _worth_waiting(books, worker, claim):
            owed_blocks += claim.blocks
            owed_slots += 1
        else:  # less came free than was counted on
            books.abandon_claim(request)


def _worth_waiting(books: Books, worker: Worker, claim: Claim) -> bool:
    if books.now_s < claim.made_s + CLAIM_PATIENCE_S:
        return bool(worker.stopping)
    return any(attempt.awaits for attempt in worker.stopping)


def _admit_to_lane(books: Books) -> None:
    while (next_in := books.lane.next_in(books.fleet.healthy)) and next_in[0] <= books.now_s:
        request = next_in[1]
        with books.reordering(request):
            books.lane.add(request)
        request.record(books.now_s, Note("overdue: it now goes before all others"))


def _review(books: Books) -> None:
    if books.now_s < books.next_review_s or not books.policy.reviews:
        return
    prompts = [attempt.request for worker in books.fleet for attempt in worker.prefilling]
    prompts = [request for request in prompts if request.unfilled_tokens and not request.output]
    prompts += [request for request in books.queue.front(REVIEW_WINDOW) if not request.output]
    if len(prompts) < 2:
        return
    books.next_review_s = books.now_s + max(_REVIEW_EVERY_S, _REVIEW_S_A_REQUEST * len(prompts))
    for request, key in zip(prompts, books.policy.review(prompts, books.outlook()), strict=True):
        if key != request.key:
            with books.reordering(request):
                request.key = key


class _Pass:
    """Merges the lane, the queue and each worker's parked requests by rank.

    A request that cannot start keeps those after it from taking the room that it waits for. It
    blocks its own queue, unless there are workers that it cannot use.
    """

    def __init__(self, books: Books) -> None:
        self._books = books
        self._kept: defaultdict[Worker, Kept] = defaultdict(Kept)
        self._over_quota: set[Tenant] = set()
        self._passed: set[Request] = set()
        for worker in books.fleet:
            if worker.starving:
                first = worker.starving[0].request
                self._kept[worker] = Kept(len(worker.starving), 0, first.urgency, first)

    def run(self) -> None:
        books = self._books
        for request in sorted(books.lane.members, key=Request.rank):
            if request.state in WAITING and not request.claim:
                self._offer(request)
        queues = [q for q in (books.queue, books.restarts, *books.fleet.parked.values()) if q]
        heads = [(head.rank(), index) for index, q in enumerate(queues) if (head := self._first(q))]
        heapify(heads)
        while heads:
            _, index = heappop(heads)
            head = self._first(queues[index])
            if head and self._offer(head) and (head := self._first(queues[index])):
                heappush(heads, (head.rank(), index))

    def _first(self, queue: Queue) -> Request | None:
        unplaced = queue is self._books.queue or queue is self._books.restarts
        return queue.first(self._over_quota if unplaced else (), self._passed)

    def _offer(self, request: Request) -> bool:
        """False means that it still waits, and so do those behind it."""
        books = self._books
        attempt, tenant = request.attempt, request.flow.tenant
        workers = books.fleet.for_parked(attempt) if attempt else books.fleet.for_prompt(request)
        if not workers or not request.limit:
            return self._nowhere_to_go(request)
        if not (tenant.has_quota_for(request) or preempt_for_quota(books, request)):
            self._over_quota.add(tenant)
            books.note_wait(request, Wait(Cause.QUOTA))
            return True
        hands_off = attempt is None and not any(workers.values())
        if hands_off and admission.decode_is_full(books, request):
            wait: Wait | None = Wait(Cause.DECODE_SLOTS)
        else:
            options = [placement.need_on(books, request, *where) for where in workers.items()]
            wait = self._find_room(request, options)
        if wait is None:
            return True
        books.note_wait(request, wait)
        if attempt is None and tenant.settings.kv_quota_tokens:
            self._over_quota.add(tenant)  # what is left of the quota is kept for it too
        choosy = not workers.keys() >= books.fleet.prefillers or books.fleet.draining
        if (
            attempt
            or not (choosy or wait.cause is Cause.SUSPECT)
            or len(self._passed) >= _LOOK_AHEAD
        ):
            return False
        self._passed.add(request)  # those behind it may fit where it cannot go
        return True

    def _nowhere_to_go(self, request: Request) -> bool:
        books = self._books
        if request.attempt:
            books.requeue(request, Note("no worker can take its KV"))
        elif books.fleet.ready or (books.fleet.draining and request.output):
            intake.shelve(books, request)
        else:
            books.note_wait(request, Wait(Cause.NO_WORKER))
            return False
        return True

    def _find_room(self, request: Request, options: list[Option]) -> Wait | None:
        books = self._books
        roomy: list[Option] = []
        full: list[Option] = []
        waits: list[Wait] = []
        for option in options:
            worker, need, kept = option.worker, option.need, self._kept[option.worker]
            if wait := admission.barred(worker, request, kept):
                waits.append(wait)
                continue
            wait = admission.lack_now(worker, need, kept)
            if wait and not _could_be_freed(books, worker, request):
                waits.append(wait)
            elif later := admission.lack_later(books, worker, request, need):
                waits.append(wait or later)
            elif wait:
                waits.append(wait)
                full.append(option)
            else:
                roomy.append(option)

        if roomy:
            roomy = placement.shortlist(placement.weigh(books, request, roomy))
            if full and all(option.late for option in roomy):
                in_time = [o for o in placement.weigh(books, request, full) if not o.late]
                if self._preempt(request, in_time):
                    return None
            return self._start(request, roomy)
        if self._preempt(request, placement.weigh(books, request, full)):
            return None
        wait = min(waits, key=lambda wait: (wait.cause is Cause.BEHIND, wait.short_blocks))
        if wait.cause is not Cause.SUSPECT:
            self._close(request, options)
        return wait

    def _start(self, request: Request, options: list[Option]) -> Wait | None:
        """Binding a prompt late keeps the order open, so it waits until some worker wants one."""
        best = placement.best(options)
        if any(option.hungry for option in options):
            start(self._books, request, best.worker, best.need.decodes)
            return None
        self._keep(best)
        return Wait(Cause.BATCH_BUDGET, best.worker.name)

    def _preempt(self, request: Request, options: list[Option]) -> bool:
        books = self._books
        plans = [
            (eviction, option)
            for option in options
            if option.hungry
            and (
                eviction := victims.choose(
                    books, option.worker, request, option.need, self._kept[option.worker]
                )
            )
        ]
        if not plans:
            return False
        eviction, option = min(
            plans, key=lambda plan: (plan[1].late, plan[0].harm(), plan[1].cost_ms)
        )
        displaced = eviction.for_blocks + eviction.for_slot
        if not books.can_evict(displaced):
            return False
        books.claim(request, option.worker, option.need)
        if displaced:
            names = tuple(attempt.request.as_other() for attempt in displaced)
            request.wait = Wait(Cause.CLAIMED, option.worker.name)
            request.record(books.now_s, Displaced(names, eviction.short_blocks))
        else:
            books.note_wait(request, Wait(Cause.CLAIMED, option.worker.name))
        for attempt in eviction.for_blocks:
            preempt(books, attempt, request, eviction.short_blocks)
        for attempt in eviction.for_slot:
            preempt(books, attempt, request, 0)
        return True

    def _keep(self, option: Option) -> None:
        kept = self._kept[option.worker]
        kept.blocks += option.need.blocks
        kept.slots += 1

    def _close(self, request: Request, options: list[Option]) -> None:
        """Its own worker is closed too, so that prefill stops when decode is full."""
        for option in options:
            self._keep(option)
        home = [request.attempt.worker] if request.attempt else []
        for worker in (*home, *(option.worker for option in options)):
            kept = self._kept[worker]
            if kept.closed_from == inf or request.urgency < kept.closed_from:
                kept.closed_from, kept.behind = request.urgency, request


def _could_be_freed(books: Books, worker: Worker, request: Request) -> bool:
    """A quick test that spares a full worker the search for victims."""
    idle = not worker.runners
    return idle or bool(worker.stopping) or admission.has_victims(books, worker, request)
