"""How far a prompt is tied to the server that has its prefix, since no other can pull it."""

from scheduler_svc.core import tuning
from scheduler_svc.core.state.entities import Request, Worker
from scheduler_svc.core.state.reasons import Cause, Wait
from scheduler_svc.core.state.view import Candidate, ClusterView

_LACK_OF_ROOM = (Cause.SLOTS, Cause.KV, Cause.KV_FORECAST, Cause.BEHIND)


def spread_common_prefix(view: ClusterView, request: Request, scored: list[Candidate]) -> None:
    """Forgives the others a prefix that many conversations share, as its server grows crowded.

    Each server computes it once for all who follow. A conversation's own part always counts.
    """
    common, holder = max(
        ((_common_tokens(request, each.worker), each.worker) for each in scored),
        key=lambda pair: pair[0],
    )
    if not common:
        return
    crowd = _recent_requests(view, holder)
    for candidate in scored:
        worker = candidate.worker
        excess = crowd - tuning.CROWDED_TIMES * _recent_requests(view, worker)
        if excess > 0 and worker.server_cache:
            start = min(worker.cached_tokens(request), common)
            end = min(common, start + int(excess * tuning.SPREAD_TOKENS_A_REQUEST))
            # `prefill_time` counts it twice: for the request, and for everyone else.
            candidate.cost_ms -= 2 * worker.timing.prefill_ms(start, end)


def server_to_wait_for(
    view: ClusterView,
    request: Request,
    fit: list[Candidate],
    candidates: list[Candidate],
    waits: list[Wait],
) -> Worker | None:
    """A full server that has more of its own prefix than the best with room.

    It waits no longer than computing that would take, so at worst it loses as much again. It
    does not wait for less urgent work to end, nor if it can meet its target elsewhere.
    """
    servers = [each.worker for each in candidates if each.worker.server_cache]
    if not servers or request.preemptions or request.attempt:
        return None
    lacking = {wait.worker for wait in waits if wait.cause in _LACK_OF_ROOM}
    full = [each for each in servers if each.name in lacking and not each.has_victims_for(request)]
    home = max(full, key=lambda each: each.cached_tokens(request), default=None)
    best = min(fit, key=lambda each: each.cost_ms)
    if home is None or (request.ttft_slo_ms and not best.late):
        return None
    start = max(best.worker.cached_tokens(request), _common_tokens(request, home))
    timing, end = best.worker.timing, home.cached_tokens(request)
    slowness = timing.answer.ms(1) / tuning.ANSWER_MS_PER_TOKEN
    saved_s = timing.prefill_ms(start, end) * slowness / 1e3
    # A shorter wait could not be timed.
    is_worth_it = saved_s > max(tuning.LOOK_AGAIN_S, view.now_s - _waits_since_s(view, request))
    return home if is_worth_it else None


def _waits_since_s(view: ClusterView, request: Request) -> float:
    """Its time in the queue does not count, or under overload no conversation would stay."""
    for record in request.history:
        if isinstance(record.reason, Wait) and record.reason.cause is Cause.PREFIX:
            return record.at_s
    return view.now_s


def _common_tokens(request: Request, worker: Worker) -> int:
    if worker.server_cache is None:
        return 0
    blocks = worker.server_cache.common(worker.prefix_of(request))
    return min(blocks * worker.spec.block_tokens, worker.cached_tokens(request)) if blocks else 0


def _recent_requests(view: ClusterView, worker: Worker) -> float:
    return worker.server_cache.recent_requests(view.now_s) if worker.server_cache else 0.0
