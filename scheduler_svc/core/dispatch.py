"""One pass over the waiting requests, in order, that starts all that can start."""

from collections import Counter
from heapq import heapify, heappop, heappush

from scheduler_svc.core import admission, intake, quota
from scheduler_svc.core.books import CLAIM_PATIENCE_S, Books
from scheduler_svc.core.queue import Queue
from scheduler_svc.core.reasons import Cause, Note, Wait
from scheduler_svc.core.request import Kind, Request
from scheduler_svc.core.room import Room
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
        _update_lane(books)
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


def _update_lane(books: Books) -> None:
    lane = books.lane
    lane.settle(books.now_s, books.fleet.healthy)
    while (next_in := lane.next_in()) and next_in[0] <= books.now_s:
        request = next_in[1]
        lane.add(request)
        books.time_wait(request)
        request.record(books.now_s, Note("overdue: it now has a part of the overdue share"))
    for request, protected, promoted in lane.changes():
        with books.reordering(request):
            request.protected, request.promoted = protected, promoted


def _review(books: Books) -> None:
    if books.now_s < books.next_review_s or not books.policy.reviews:
        return
    prompts = [attempt.request for worker in books.fleet for attempt in worker.prefilling]
    if len(prompts) + books.waiting < 2:
        return
    prompts = [request for request in prompts if request.unfilled_tokens and not request.output]
    queues = [queue for queue in (books.queue, *books.fleet.brought.values()) if queue]
    for queue in queues:
        prompts += [r for r in queue.front(max(1, REVIEW_WINDOW // len(queues))) if not r.output]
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
        self._room = Room(books)
        self._blocked: set[Tenant | Kind] = set()  # tenants at their quotas, and kinds with no room
        self._passed: set[Request] = set()
        self._kept_quota: Counter[Tenant] = Counter()  # for promoted requests that still wait

    def run(self) -> None:
        books = self._books
        promoted = (r for r in books.lane.members if r.promoted and r.state in WAITING)
        for request in sorted(promoted, key=Request.rank):
            if request.state in WAITING and not request.claim:
                self._offer(request)
        fleet = books.fleet
        every = (books.queue, books.restarts, *fleet.parked.values(), *fleet.brought.values())
        queues = [queue for queue in every if queue]
        heads = [(head.rank(), index) for index, q in enumerate(queues) if (head := self._first(q))]
        heapify(heads)
        while heads:
            _, index = heappop(heads)
            head = self._first(queues[index])
            if head and self._offer(head) and (head := self._first(queues[index])):
                heappush(heads, (head.rank(), index))

    def _first(self, queue: Queue) -> Request | None:
        charged = queue in self._books.fleet.parked.values()
        return queue.first(() if charged else self._blocked, self._passed)

    def _offer(self, request: Request) -> bool:
        """False means that it still waits, and so do those behind it."""
        books = self._books
        attempt, tenant = request.attempt, request.flow.tenant
        workers = books.fleet.for_parked(attempt) if attempt else books.fleet.for_prompt(request)
        if not workers or not request.limit:
            return self._nowhere_to_go(request)
        short_tokens = tenant.quota_short(request, self._kept_quota[tenant])
        if short_tokens > 0 and not quota.make_room(books, request, short_tokens):
            self._keep_quota(request)
            books.note_wait(request, Wait(Cause.QUOTA))
            return True
        hands_off = attempt is None and not any(workers.values())
        if hands_off and admission.decode_is_full(books, request):
            wait: Wait | None = Wait(Cause.DECODE_SLOTS)
        else:
            wait = self._room.find(request, workers)
        if wait is None:
            return True
        books.note_wait(request, wait)
        if attempt is None and tenant.settings.kv_quota_tokens:
            self._keep_quota(request)
        return not (attempt or request.home) and self._pass_over(request, wait, workers)

    def _keep_quota(self, request: Request) -> None:
        """Those behind it get no spare quota, but a more urgent one may still free its own."""
        tenant = request.flow.tenant
        if request.promoted:
            self._kept_quota[tenant] += tenant.charge_for(request)
        else:
            self._blocked.add(tenant)

    def _pass_over(self, request: Request, wait: Wait, workers: dict[Worker, bool]) -> bool:
        """Whether those behind it may still fit, on a worker that it cannot use."""
        fleet = self._books.fleet
        others = fleet.prefillers - workers.keys()
        usual = not fleet.draining and wait.cause is not Cause.SUSPECT
        if usual and not others:
            return False
        if usual and not any(worker.serves(request) for worker in others):
            self._blocked.add(request.kind)
        elif len(self._passed) < _LOOK_AHEAD:
            self._passed.add(request)
        else:
            return False
        return True

    def _nowhere_to_go(self, request: Request) -> bool:
        books, fleet = self._books, self._books.fleet
        if request.attempt:
            books.requeue(request, Note("no worker can take its KV"))
        elif not request.home and (fleet.ready or (fleet.draining and request.output)):
            intake.shelve(books, request)
        else:
            books.note_wait(request, Wait(Cause.NO_WORKER))
            return False
        return True
