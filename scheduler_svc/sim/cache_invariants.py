"""What must hold of the host caches, the copies and the sessions after every event."""

from collections import Counter
from collections.abc import Collection, Sequence

from scheduler_svc.core.messages import Tier
from scheduler_svc.core.state.entities import Worker
from scheduler_svc.core.state.plan import CopyBlocks, Plan, ShareBlocks
from scheduler_svc.core.state.scheduler_state import SchedulerState
from scheduler_svc.sim.violation import require


def check(state: SchedulerState, plan: Plan) -> None:
    for worker in state.fleet:
        _check_host(state, worker)
    _check_sessions(state)
    _check_pulls(plan)


def check_nothing_leaked(worker: Worker, on_host: Collection[int]) -> None:
    """A worker evicts nothing from host memory, so a block that the core forgot would stay."""
    lost = set(on_host).difference(worker.host.kv)
    require(not lost, f"{worker.name} keeps {len(lost)} blocks in host memory that are not counted")


def _check_host(state: SchedulerState, worker: Worker) -> None:
    holdings: list[Sequence[int]] = list(worker.host.kept.values())
    copied = [
        copy.hashes
        for copy in state.cache.copies.values()
        if (worker, Tier.HOST) in ((copy.source, copy.source_tier), (copy.target, copy.target_tier))
    ]
    holders = Counter(digest for hashes in holdings + copied for digest in hashes)
    ledger = worker.host.kv
    counted = {
        each: run.holders for run in ledger.root.walk() if run.holders for each in run.hashes
    }
    require(holders == counted, f"{worker.name} has a host block counted wrongly")
    require(len(holders) == ledger.used, f"{worker.name} has its host blocks added up wrongly")
    # A swap takes its room even from a copy under way.
    room = worker.spec.host_cache_room(worker.host_used)
    kept = len({digest for hashes in holdings for digest in hashes})
    require(kept <= room, f"{worker.name} keeps {kept} of {room} host blocks")
    for session in worker.host.kept:
        require(state.cache.kept_on.get(session) is worker, "a session is kept in two places")
        require(not session.ended or session.live, "a session that has ended is kept")


def _check_sessions(state: SchedulerState) -> None:
    require(len(state.cache.sessions) <= state.settings.max_sessions, "too many sessions are known")
    turns = [(request, request.turn) for request in state.requests if request.turn]
    live = Counter(turn.session for _, turn in turns)
    for request, turn in turns:
        session = turn.session
        require(session.live == live[session], f"{request.id} has its session counted wrongly")
        owner = session.tenant == request.tenant or not session.id
        require(owner, f"{request.id} is in another tenant's session")
    for session in (*state.cache.kept_on, *state.cache.last_on):
        require(session.live == live[session], "a session has a turn that is not live")
        require(not session.ended or session.live, "a session that has ended is remembered")


def _check_pulls(plan: Plan) -> None:
    """Both ends hear of each, and of the same blocks."""
    orders = [(worker, order) for worker, each in plan.orders.items() for order in each]
    shares = {(w, o.id): o.block_hashes for w, o in orders if isinstance(o, ShareBlocks)}
    for _, order in orders:
        if isinstance(order, CopyBlocks) and order.source and order.source in plan.orders:
            shared = shares.get((order.source, order.id))
            require(shared == order.block_hashes, "a pull's source was not told of its blocks")
