"""Weighs the workers on which a waiting request could go on."""

from dataclasses import dataclass
from math import inf

from baton.costs import StepShape
from scheduler_svc.core.books import Books
from scheduler_svc.core.messages import Role
from scheduler_svc.core.pace import LEAST_CHUNK_TOKENS, Pace, chunk_room, pace_of
from scheduler_svc.core.request import Request
from scheduler_svc.core.starting import blocks_to_start
from scheduler_svc.core.worker import Claim, Worker

# Decode is behind once a step takes this share of the request's target. With no target, it is
# behind once a step takes this many times what the request's would take alone.
_BUSY_SHARE_OF_TARGET = 0.8
_BUSY_TIMES_ALONE = 2.0


@dataclass(slots=True)
class Option:
    worker: Worker
    need: Claim
    cost_ms: float = 0.0
    lent: bool = False  # the phase is not this worker's own
    behind: bool = False  # the worker is not keeping up with the phase
    hungry: bool = True  # its next batch has budget left for this request


def need_on(books: Books, request: Request, worker: Worker, decodes: bool) -> Option:
    return Option(worker, Claim(blocks_to_start(books.settings, request, worker, decodes), decodes))


def weigh(books: Books, request: Request, option: Option) -> Option:
    pace = pace_of(option.worker, books.now_s, books.settings)
    if request.attempt is None:
        _weigh_prefill(books, request, option, pace)
    elif request.attempt.filled:
        _weigh_decode(books, request, option, pace)
    return option


def shortlist(options: list[Option]) -> list[Option]:
    """Workers are lent only when those of the right role are all full or behind."""
    own = [option for option in options if not option.lent]
    return options if all(option.behind for option in own) else own


def cheapest(options: list[Option]) -> Option:
    return min(options, key=lambda option: (option.cost_ms, option.worker.kv.used))


def _weigh_prefill(books: Books, request: Request, option: Option, pace: Pace) -> None:
    """The cost is the time to its first token, plus the work that it adds for everyone else."""
    worker, timing = option.worker, option.worker.timing
    start = worker.reusable_tokens(request)
    rank = request.rank()
    placed = (*(attempt.request for attempt in worker.prefilling), *worker.claims)
    ahead = [other for other in placed if other.rank() < rank and _is_prompt(other)]
    ahead_tokens = sum(other.unfilled_tokens for other in ahead)
    ahead_ms = sum(
        timing.prefill_ms(other.length - other.unfilled_tokens, other.length) for other in ahead
    )
    own_ms = timing.prefill_ms(start, request.length)
    slowdown = _slowdown(worker, pace, request)
    wait_ms = max(0.0, worker.free_at_s - books.now_s) * 1e3 + ahead_ms * slowdown
    option.cost_ms = wait_ms + own_ms * (slowdown + 1)
    option.lent = worker.role is Role.DECODE

    queued_tokens = max(0, books.queue.tokens - request.length) / len(books.fleet.parked)
    queued_ms = timing.prefill_ms(0, 1) * queued_tokens
    option.behind = wait_ms + queued_ms * slowdown > books.settings.lend_after_ms

    room = chunk_room(worker, pace, pace.shape, request, start)
    if room < min(LEAST_CHUNK_TOKENS, worker.spec.batch_tokens):
        room = 0
    capped = int(books.settings.max_prompt_share * worker.spec.batch_tokens)
    next_batch = sum(min(other.unfilled_tokens, max(1, capped)) for other in ahead)
    # With its orders all in flight, a worker is given just one prompt to have ready.
    option.hungry = next_batch < room if worker.takes_batch else ahead_tokens == 0


def _is_prompt(request: Request) -> bool:
    return request.attempt is None or not request.attempt.filled


def _slowdown(worker: Worker, pace: Pace, request: Request) -> float:
    """How many times longer a prompt takes beside this worker's decodes than alone."""
    if pace.sustained_ms == inf:
        return 1.0
    limit_ms = pace.sustained_ms
    if pace.slack_for(request) == inf:
        limit_ms = pace.comfort_for(request)
    tokens = max(1, worker.timing.largest_chunk(pace.shape, 0, limit_ms))
    step_ms = worker.timing.step_ms(pace.shape.with_chunk(0, tokens))
    return step_ms / worker.timing.prefill_ms(0, tokens)


def _weigh_decode(books: Books, request: Request, option: Option, pace: Pace) -> None:
    """The cost is the time of a step with it, plus a share of the wait for its first."""
    worker, timing = option.worker, option.worker.timing
    decodes, context_tokens, _, _ = pace.shape
    step_ms = timing.step_ms(StepShape(decodes + 1, context_tokens + request.length))
    wait_ms = max(0.0, worker.free_at_s - books.now_s) * 1e3
    if request.attempt and request.attempt.worker is not worker:
        wait_ms += timing.link.ms(request.length)
    option.cost_ms = step_ms + wait_ms / books.settings.grant_tokens
    option.lent = worker.role is Role.PREFILL
    if request.tpot_slo_ms:
        option.behind = step_ms > _BUSY_SHARE_OF_TARGET * request.tpot_slo_ms
    else:
        option.behind = step_ms > _BUSY_TIMES_ALONE * timing.step_ms(StepShape(1, request.length))
