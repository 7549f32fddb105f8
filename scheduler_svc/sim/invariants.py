"""What must hold after every event. The modelled workers check their own budgets besides."""

from collections import Counter
from math import inf

from scheduler_svc.core.state.entities import Health, Request, Worker
from scheduler_svc.core.state.lifecycle import WAITING, State
from scheduler_svc.core.state.plan import Batch, Grants, Pause, Place, Plan, Pull, Release, SwapOut
from scheduler_svc.core.state.request import Outcome
from scheduler_svc.core.state.scheduler_state import SchedulerState
from scheduler_svc.sim import cache_invariants
from scheduler_svc.sim.client import Client, next_token
from scheduler_svc.sim.violation import Violation, require

__all__ = ["Violation", "check", "check_answer"]


def check(books: SchedulerState, plan: Plan, *, quiet: bool) -> None:
    """`quiet` says that no message, step or copy is under way."""
    state = books  # the parameter's name is public
    for worker in state.fleet:
        _check_budgets(worker)
    _check_places(state)
    _check_quotas(state)
    _check_plan(plan)
    cache_invariants.check(state, plan)
    if quiet:
        _check_at_rest(state, plan)


def check_answer(client: Client, request: Request) -> None:
    """The client got each token once and in order, as if its request had run alone."""
    token, seed = 0, client.seed(client.weights)
    for position, received in enumerate(client.received):
        token = next_token(token, seed)
        require(received == token, f"token {position} of {client.name} is wrong")
    whole = request.opaque or client.received == request.output
    require(whole, f"{client.name} did not get all its tokens")
    if request.outcome is Outcome.FINISHED:
        due = min(client.answer_tokens, request.limit - request.prompt_tokens)
        got, due = len(client.received), client.answer_tokens if request.opaque else due
        require(got == due, f"{client.name} finished with {got} of {due} tokens")


def _check_budgets(worker: Worker) -> None:
    spec, attempts = worker.spec, worker.attempts.values()
    holders: Counter[int] = Counter()
    private = 0
    for attempt in attempts:
        if attempt.blocks:
            holders.update(attempt.hashes)
            private += attempt.blocks - len(attempt.hashes)
    for what, counted, real, budget in (
        ("blocks", worker.kv.used, private + len(holders), spec.kv_blocks),
        ("slots", worker.slots_used, sum(a.has_slot for a in attempts), spec.max_sequences),
        ("host blocks", worker.host_used, sum(a.host_blocks for a in attempts), spec.host_blocks),
    ):
        if counted != real or (real > budget and not worker.own):  # its own are adopted regardless
            raise Violation(f"{worker.name} has {real} of {budget} {what}, counted as {counted}")
    held = {
        each: run.holders for run in worker.kv.root.walk() if run.holders for each in run.hashes
    }
    require(holders == held, f"{worker.name} has a shared block counted wrongly")


def _check_quotas(state: SchedulerState) -> None:
    """One that could not yield in this plan does so in the next."""
    for name, settings in state.settings.tenants.items():
        if (
            (tenant := state.tenants.find(name))
            and settings.kv_quota_tokens
            and not state.next.stale
        ):
            holders = [r for r in state.requests if r.flow.tenant is tenant and r.attempt]
            tokens = sum(max(r.length - 1, r.attempt.granted) for r in holders if r.attempt)
            excused = len(holders) == 1 or any(request.tied for request in holders)
            require(excused or tokens <= settings.kv_quota_tokens, f"{name} holds {tokens} tokens")


def _check_places(state: SchedulerState) -> None:
    for worker in state.fleet:
        for attempt in worker.attempts.values():
            request = attempt.request
            if not (attempt.current or attempt.released):
                require(request.source is attempt, f"{request.id} has a forgotten attempt")
                require(not attempt.has_slot, f"{request.id} runs in two places")
    waiting = 0
    for request in state.requests:
        placed = request.attempt is not None and request.attempt.worker in state.fleet
        if placed == (request.state is State.QUEUED):
            raise Violation(f"{request!r} is in the wrong place")
        if request.state in WAITING:
            waiting += 1
            aside = (
                request.nominated
                or request.promoted
                or request.backpressured
                or request in state.queues.unschedulable
            )
            if bool(aside) == (state.queues.holding(request) is not None):
                raise Violation(f"{request!r} is filed wrongly")
    require(waiting == state.waiting, f"{waiting} requests wait, and {state.waiting} are counted")


def _check_plan(plan: Plan) -> None:
    run: set[int] = set()
    evicted: set[int] = set()
    for orders in plan.orders.values():
        for order in orders:
            match order:
                case Place(attempt) | Pull(attempt):
                    run.add(attempt)
                case Batch(chunks):
                    run.update(chunk.attempt for chunk in chunks)
                case Grants(attempts):
                    run.update(attempts)
                case Pause(attempt) | SwapOut(attempt) | Release(attempt):
                    evicted.add(attempt)
    require(not run & evicted, f"one plan both runs and evicts attempts {run & evicted}")


def _check_at_rest(state: SchedulerState, plan: Plan) -> None:
    """With nothing under way, only a timer or an absent worker or reader excuses a request."""
    if not state.requests:
        for worker in state.fleet:
            require(not worker.kv.used, f"the cluster is idle and {worker.name} holds blocks")
    stalled = any(worker.health is Health.STALLED for worker in state.fleet)
    held = state.queues.deferred and state.cache.working_set.expire(state.now_s) < inf
    copying = state.cache.copies or min(state.transfers.values(), default=inf) < inf
    timed = state.queues.skips_some or held or copying
    if stalled or timed or plan.wake_at_s == state.now_s or not state.fleet.ready:
        return
    for request in state.requests:
        tenant = request.flow.tenant
        own_quota = state.tenants.quota_short(request) > 0 and any(
            r.backpressured for r in state.tenants.charges[tenant]
        )
        excused = request.backpressured or request in state.queues.unschedulable or own_quota
        require(excused, f"{request!r} could run, and nothing is under way: {request.wait}")
