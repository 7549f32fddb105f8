"""All that the core knows, and the few moves by which it changes.

Nothing here decides anything. The other modules do, and then call these moves, which keep the
queues, ledgers and histories in agreement.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from math import inf

from scheduler_svc.core.fleet import Fleet
from scheduler_svc.core.lane import Lane
from scheduler_svc.core.lengths import AnswerLengths
from scheduler_svc.core.messages import Evict, Grants, Order, Plan, Release, UpdateKind
from scheduler_svc.core.policies import Outlook, Policy
from scheduler_svc.core.queue import Queue
from scheduler_svc.core.reasons import Cause, Note, Reason, Wait
from scheduler_svc.core.request import Outcome, Request
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.states import WAITING, State, is_legal
from scheduler_svc.core.tenants import Tenants
from scheduler_svc.core.worker import Attempt, Claim, Worker

# Room that waits on a transfer may be long in coming. After this, other workers are tried again.
CLAIM_PATIENCE_S = 0.5


class Books:
    def __init__(self, settings: CoreSettings, policy: Policy, attempt_ids: Iterator[int]) -> None:
        self.settings = settings
        self.policy = policy
        self.attempt_ids = attempt_ids
        self.now_s = 0.0

        self.fleet = Fleet(settings)
        self.tenants = Tenants(settings)
        self.lane = Lane(settings)
        self.answers = AnswerLengths()
        self.requests: dict[Request, None] = {}
        self.queue = Queue()  # requests with no token yet
        self.restarts = Queue()  # answers that have begun, and need their KV computed again
        # Requests that none of the present workers can serve, set aside so that they block
        # nobody, each with the time at which to ask whether any ever will.
        self.shelf: dict[Request, float] = {}
        self.shelf_due_s = inf
        self.transfers: dict[Request, float] = {}  # with the time at which each is given up

        self.plan = Plan()
        self.changed = False  # something happened that may let a waiting request start
        self.stepped: dict[Worker, None] = {}
        self.just_run: set[Attempt] = set()  # started or given a chunk in this plan
        self.try_again = False
        self.prompts_press = False  # see easing.py
        self.next_review_s = -inf
        self.checked_s = -inf
        self.waiting = 0
        self.preemptions = 0
        self._serials = count()

    def reconfigure(self, settings: CoreSettings) -> None:
        self.settings = self.lane.settings = settings
        self.tenants.reconfigure(settings)
        self.changed = True

    def outlook(self) -> Outlook:
        return Outlook(self.now_s, self.fleet.healthy, self.settings)

    def next_timer_s(self) -> float | None:
        times = [*self.transfers.values(), self.shelf_due_s]
        if self.transfers and any(worker.claims for worker in self.fleet):
            times.append(self.now_s + CLAIM_PATIENCE_S)
        if self.fleet.ready:
            times.append(self.lane.next_change_s())
        return min((at_s for at_s in times if at_s < inf), default=None)

    def order(self, worker: Worker, order: Order) -> None:
        self.plan.orders.setdefault(worker, []).append(order)

    def order_out(self, attempt: Attempt, order: Order) -> None:
        """Stops an attempt, and takes back any grant that has not been sent yet."""
        for earlier in self.plan.orders.get(attempt.worker, ()):
            while isinstance(earlier, Grants) and attempt.id in earlier.attempts:
                index = earlier.attempts.index(attempt.id)
                del earlier.attempts[index], earlier.positions[index]
        self.order(attempt.worker, order)

    def can_evict(self, victims: Iterable[Attempt]) -> bool:
        """No plan both runs an attempt and evicts it. If it would, the next plan tries again."""
        if self.just_run.isdisjoint(victims):
            return True
        self.try_again = True
        return False

    # Requests

    def accept(self, request: Request) -> None:
        request.serial = next(self._serials)
        request.waited_s = max(0.0, self.now_s - request.arrival_s)
        self.requests[request] = None
        self.tenants.enter(request)
        request.key = self.policy.key(request, self.outlook())
        if request.home:
            request.home.own[request] = None
        request.wait = self._behind(request)
        request.record(self.now_s, request.wait)
        self.waiting += 1
        self.file(request)

    def set_state(self, request: Request, state: State, reason: Reason | None = None) -> None:
        if not is_legal(request.state, state):
            raise AssertionError(f"{request.id} cannot go from {request.state} to {state}")
        self._unfile(request)
        self.waiting += (state in WAITING) - (request.state in WAITING)
        request.state = state
        request.wait = None
        request.record(self.now_s, reason)
        if (
            state in WAITING
            and not (request.claim or request.held)
            and (wait := self._behind(request))
        ):
            self.note_wait(request, wait)
        self.file(request)

    def _behind(self, request: Request) -> Wait | None:
        """A pass over the queues gives a reason only to those at their fronts."""
        first = self._queue_for(request).first()
        ahead = first is not None and first.rank() < request.rank()
        return Wait(Cause.BEHIND, behind=first.as_other()) if first and ahead else None

    def note_wait(self, request: Request, wait: Wait) -> None:
        """Only a new cause is recorded. The size of a shortfall changes all the time."""
        if request.wait is None or request.wait.cause is not wait.cause:
            request.record(self.now_s, wait)
        request.wait = wait

    def end(self, request: Request, outcome: Outcome, detail: str = "") -> None:
        self._detach(request)
        self.shelf.pop(request, None)
        self.set_state(request, State.ENDED)
        self.lane.discard(request)
        self.tenants.exit(request)
        del self.requests[request]
        if request.home:
            del request.home.own[request]
        if outcome is Outcome.FINISHED:
            self.answers.observe(request.urgency, len(request.output))
        self.announce_end(request, outcome, detail)

    def announce_end(self, request: Request, outcome: Outcome, detail: str) -> None:
        request.outcome, request.detail = outcome, detail
        self.plan.ended.append(request)
        self.changed = True

    def requeue(self, request: Request, reason: Reason | None = None) -> None:
        """Gives up whatever KV it has. Its tokens, and its place in the order, are kept."""
        if request.committed:
            why = f"{reason or 'it lost its KV'}, and a passthrough cannot be resumed"
            self.end(request, Outcome.CUT_OFF, f"{why}: send it again from the start")
            return
        if request.attempt:
            self._count_lost_work(request.attempt)
        self._detach(request)
        self.tenants.charge(request, False)
        self.set_state(request, State.QUEUED, reason)

    def _count_lost_work(self, attempt: Attempt) -> None:
        """It is waste, it is charged to the tenant's share, and its time counts as waiting."""
        request, unseen_tokens = attempt.request, attempt.unseen_tokens(self.now_s)
        self.plan.wasted_tokens += request.kv_tokens + unseen_tokens
        if attempt.worker.spec.self_paced and not attempt.filled:
            request.flow.served += (request.length + unseen_tokens) * request.flow.token_cost
        self.lane.track(request, False, self.now_s)
        if len(request.output) > attempt.started_at_tokens or request.source:
            request.waited_s += attempt.worker.timing.prefill_ms(0, request.length) / 1e3
        else:
            ran_s = self.now_s - attempt.started_s
            request.waited_s = max(request.waited_s, attempt.waited_s + ran_s)

    def return_to_source(self, request: Request, reason: Reason) -> None:
        """Calls off a transfer."""
        assert request.attempt and request.source
        if request.source.worker.spec.self_paced:  # its ticket may be spent
            self.requeue(request, reason)
            return
        del self.transfers[request]
        self.release(request.attempt)
        request.attempt, request.source = request.source, None
        request.attempt.leaving = False
        request.attempt.worker.recount(request.attempt)
        self.set_state(request, State.PAUSED, reason)

    @contextmanager
    def reordering(self, request: Request) -> Iterator[None]:
        """Wraps any change to what its rank depends on, or to where it belongs."""
        self._unfile(request)
        yield
        if request.attempt:
            request.attempt.worker.recount(request.attempt)
        self.file(request)

    def file(self, request: Request) -> None:
        """Puts it in the queue that it now belongs in, if any."""
        self.time_wait(request)
        if request.state not in WAITING or request.claim:
            return
        self.changed = True
        if not (request.promoted or request.held or request in self.shelf):
            self._queue_for(request).add(request)

    def _queue_for(self, request: Request) -> Queue:
        if request.attempt:
            return self.fleet.parked[request.attempt.worker]
        if request.home:
            return self.fleet.brought[request.home]
        return self.restarts if request.output else self.queue

    def time_wait(self, request: Request) -> None:
        """A prompt for which no chunk is being computed waits too, as does a decode set aside."""
        idle = False
        if attempt := request.attempt:
            chunked = request.state is State.PREFILLING and not attempt.worker.spec.self_paced
            idle = (chunked and not attempt.chunks_in_flight) or attempt in attempt.worker.aside
        exempt = request.overdue or request.held or request in self.shelf
        waiting = (idle or request.state in WAITING) and not exempt
        self.lane.track(request, waiting, self.now_s)

    def _unfile(self, request: Request) -> None:
        if request.queue is not None:
            request.queue.remove(request)

    def begin_answer(self, attempt: Attempt) -> None:
        """Notes the first output that this scheduler has of a request."""
        request = attempt.request
        written = max(0, len(request.output) - 1)
        request.first_token_s = self.now_s
        request.pace_origin_s = self.now_s - request.tpot_slo_ms / 1e3 * written
        request.weights = attempt.worker.spec.weights
        self.plan.began.append(request)

    def _detach(self, request: Request) -> None:
        self._unfile(request)
        self.drop_claim(request)
        self.transfers.pop(request, None)
        for attempt in (request.attempt, request.source):
            if attempt:
                self.release(attempt)
        request.attempt = request.source = None

    # Claims

    def claim(self, request: Request, worker: Worker, claim: Claim) -> None:
        self._unfile(request)
        request.claim = worker
        self.tenants.charge(request, True)
        worker.claims[request] = claim
        worker.claimed_blocks += claim.blocks

    def drop_claim(self, request: Request) -> None:
        """The caller starts the request or files it."""
        if worker := request.claim:
            worker.claimed_blocks -= worker.claims.pop(request).blocks
            request.claim = None

    def abandon_claim(self, request: Request) -> None:
        if not request.claim:
            return
        with self.reordering(request):
            self.drop_claim(request)
            self.tenants.charge(request, request.attempt is not None)
            if request.attempt:
                request.attempt.leaving = False  # it was to move, and now stays
            if request.state is State.YIELDING:
                self.changed = True

    # Attempts

    def occupy(self, attempt: Attempt, tokens: int) -> None:
        """Takes a slot, and enough blocks for `tokens` tokens of KV."""
        worker = attempt.worker
        blocks = max(attempt.blocks, worker.blocks_for(tokens))
        if attempt.blocks:
            worker.kv.grow(blocks - attempt.blocks)
        else:
            worker.kv.acquire(attempt.hashes, blocks)
        attempt.blocks = blocks
        attempt.has_slot = True
        worker.slots_used += 1

    def vacate(self, attempt: Attempt, *, blocks: bool) -> None:
        """Gives back its slot, and its device blocks if asked."""
        worker = attempt.worker
        worker.slots_used -= attempt.has_slot
        attempt.has_slot = False
        if blocks and attempt.blocks:
            worker.kv.release(attempt.hashes, attempt.blocks)
            attempt.blocks = 0
        worker.recount(attempt)
        self.changed = True

    def set_host_blocks(self, attempt: Attempt, blocks: int) -> None:
        attempt.worker.host_used += blocks - attempt.host_blocks
        attempt.host_blocks = blocks

    def release(self, attempt: Attempt) -> None:
        """Orders it released, unless it is gone or going."""
        worker = attempt.worker
        if attempt.id in worker.attempts and not attempt.released:
            attempt.awaits = UpdateKind.RELEASED
            attempt.leaving = True
            attempt.watch_at = 0
            worker.recount(attempt)
            request = attempt.request
            self.order_out(attempt, Evict(request) if request.home else Release(attempt.id))
            self.changed = True

    def attempt_lost(self, attempt: Attempt) -> None:
        """Its worker has released it, as ordered or not."""
        request, ordered = attempt.request, attempt.released
        self.close(attempt)
        if attempt.current or request.source is attempt:
            self.requeue(request, None if ordered else Note(f"{attempt.worker.name} evicted it"))

    def close(self, attempt: Attempt) -> None:
        """Takes it off the books. Its worker has let go of it."""
        del attempt.worker.attempts[attempt.id]
        self.set_host_blocks(attempt, 0)
        self.vacate(attempt, blocks=True)
