"""How far a prompt is tied to the server that has its prefix, since no other can pull it."""

from scheduler_svc.core import tuning
from scheduler_svc.core.state.entities import Request, Worker
from scheduler_svc.core.state.reasons import Cause, Wait
from scheduler_svc.core.state.view import Candidate, ClusterView

_LACK_OF_ROOM = (Cause.SLOTS, Cause.KV, Cause.KV_FORECAST, Cause.BEHIND)


def spread_common_prefix(request: Request, scored: list[Candidate]) -> None:
    """Forgives the others a prefix that many conversations share, as its servers grow crowded.

    Each server computes it once for all who follow. A conversation's own part always counts.
    """
    common = max(_common_tokens(request, each.worker) for each in scored)
    if not common:
        return
    cached = {each.worker: each.worker.cached_tokens(request) for each in scored}
    crowd = min(_branches(request, each, common) for each in cached if cached[each] >= common)
    for candidate in scored:
        start = min(cached[candidate.worker], common)
        end = min(common, start + crowd * tuning.SPREAD_TOKENS_A_BRANCH)
        if candidate.worker.server_cache:
            # `prefill_time` counts it twice: for the request, and for everyone else.
            candidate.cost_ms -= 2 * candidate.worker.timing.prefill_ms(start, end)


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


def _branches(request: Request, worker: Worker, tokens: int) -> int:
    """The conversations there, beyond its first, that go on from so much of the prompt."""
    if worker.server_cache is None:
        return 0
    prefix = worker.prefix_of(request)[: tokens // worker.spec.block_tokens]
    return max(0, worker.server_cache.branches(prefix) - 1)
