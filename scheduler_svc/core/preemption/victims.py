"""Victims: picks the least that must yield, for a request to start or for an answer to grow."""

from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from scheduler_svc.core.cache.ledger import FreedBlocks
from scheduler_svc.core.placement.filter import Holdback
from scheduler_svc.core.state.entities import Attempt, Request, Worker
from scheduler_svc.core.state.lifecycle import State
from scheduler_svc.core.state.view import Candidate, ClusterView


class Victims(NamedTuple):
    """Both lists are empty when what is already on its way back is enough."""

    for_blocks: list[Attempt]
    for_slot: list[Attempt]
    short_blocks: int

    def harm(self, now_s: float) -> tuple[float, int, int]:
        """Lower is better: less urgent victims, then fewer, then less of their answers lost."""
        victims = self.for_blocks + self.for_slot
        most_urgent = min((attempt.request.victim_priority for attempt in victims), default=inf)
        return (-most_urgent, len(victims), sum(a.unseen_tokens(now_s) for a in victims))


def to_start(
    view: ClusterView, request: Request, candidate: Candidate, holdback: Holdback
) -> Victims | None:
    """None if all possible victims together would not be enough."""
    worker = candidate.worker
    freed = worker.returning_blocks(worker.hashes_of(request))
    # Room that is held back for others is no use to it, but it need not free any for them either.
    spare = worker.free_blocks + freed.blocks
    short_blocks = candidate.blocks and candidate.blocks - spare + min(
        holdback.blocks, max(0, spare)
    )
    has_slot = worker.free_slots + worker.returning_slots() > holdback.slots
    if short_blocks <= 0 and has_slot:
        return Victims([], [], 0)

    preemptible = _preemptible(view, worker, request)
    for_blocks = _free_blocks(preemptible, freed, short_blocks)
    if for_blocks is None:
        return None
    if has_slot or any(attempt.has_slot for attempt in for_blocks):
        return Victims(for_blocks, [], short_blocks)
    runner = next((attempt for attempt in preemptible if attempt.has_slot), None)
    if runner is None:
        return None
    if short_blocks > 0:  # the runner's blocks may make the others needless
        freed = worker.returning_blocks(worker.hashes_of(request))
        if _free_blocks([runner], freed, short_blocks):
            return Victims([runner], [], short_blocks)
    return Victims(for_blocks, [runner], max(0, short_blocks))


def _preemptible(view: ClusterView, worker: Worker, request: Request) -> list[Attempt]:
    """Least urgent first, and among equals the one that loses least."""
    # On a worker where nothing runs, no room will ever come free by itself. There the order
    # decides among those that wait, whatever the threshold.
    stuck = not (worker.runners or worker.stopping or worker.reservations)
    if not (stuck or worker.has_victims_for(request)):
        return []
    cutoff = view.settings.preemptible_above(request.preemptor_priority)
    attempts = [
        a
        for a in worker.attempts.values()
        if a.blocks
        and not a.stopping
        and a.request is not request
        and a.request.state is not State.RESTORING
        and (a.request.victim_priority > cutoff or (stuck and _waits_behind(view, a, request)))
    ]

    def order(attempt: Attempt) -> tuple[float, int, int]:
        lost_tokens = attempt.request.kv_tokens + attempt.unseen_tokens(view.now_s)
        return (-attempt.request.victim_priority, lost_tokens, -attempt.request.serial)

    return sorted(attempts, key=order)


def _waits_behind(view: ClusterView, attempt: Attempt, request: Request) -> bool:
    """One that only waits to be handed off will go unpushed, unless its queue is held up."""
    other = attempt.request
    if other.nominated or other.rank() <= request.rank():
        return False
    if _stays(view, attempt):
        return True
    if (queue := view.queues.holding(other)) is None:
        return False
    head = queue.first()
    by_head = head and head.attempt and head.rank() > request.rank() and _stays(view, head.attempt)
    return bool(by_head) or view.queues.holding(request) is queue


def _stays(view: ClusterView, attempt: Attempt) -> bool:
    return not attempt.prefilled or view.fleet.may_stay(attempt)


def _free_blocks(attempts: list[Attempt], freed: FreedBlocks, short: int) -> list[Attempt] | None:
    if short <= 0:
        return []
    if sum(attempt.blocks for attempt in attempts) < short:
        return None
    enough = freed.blocks + short
    picked: list[Attempt] = []
    for attempt in attempts:
        picked.append(attempt)
        freed.add(attempt.hashes, attempt.blocks)
        if freed.blocks >= enough:
            break
    else:
        return None
    for attempt in picked[-2::-1]:  # spare those that later picks made needless, most urgent first
        freed.remove(attempt.hashes, attempt.blocks)
        if freed.blocks >= enough:
            picked.remove(attempt)
        else:
            freed.add(attempt.hashes, attempt.blocks)
    return picked


def holders_in_order(worker: Worker) -> list[Attempt]:
    """When running answers cannot grow, the last of these yields, whatever the threshold."""
    holders = [a for a in worker.attempts.values() if a.blocks and not a.leaving]
    return sorted(holders, key=lambda attempt: attempt.request.rank_as_holder())


def may_yield_for_growth(attempt: Attempt) -> bool:
    """A resumed request writes a token before growth can take it again, so nothing thrashes."""
    request = attempt.request
    if request.pinned or request.state in (State.YIELDING, State.RESTORING):
        return False
    return not attempt.has_slot or len(request.output) > request.yielded_at_tokens


def for_quota(
    requests: Iterable[Request], charges: dict[Request, int], short_tokens: float
) -> list[Request]:
    """The first of these that free enough of their tenant's quota, or else all."""
    victims = []
    for request in requests:
        if short_tokens <= 0:
            break
        victims.append(request)
        short_tokens -= charges[request]
    for request in victims[-2::-1]:  # spare those that later picks made needless
        if short_tokens + charges[request] <= 0:
            victims.remove(request)
            short_tokens += charges[request]
    return victims
