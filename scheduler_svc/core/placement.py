"""Weighs the workers on which a waiting request could go on."""

from dataclasses import dataclass
from math import inf

from baton.costs import StepShape
from scheduler_svc.core.books import Books
from scheduler_svc.core.easing import has_room
from scheduler_svc.core.messages import Feature, Role
from scheduler_svc.core.pace import chunk_room, pace_of, prefill_share
from scheduler_svc.core.request import Rank, Request
from scheduler_svc.core.starting import blocks_to_start
from scheduler_svc.core.worker import Attempt, Claim, Worker

# Decode is behind once a step takes this share of the request's target. With no target, it is
# behind once a step takes this many times what the request's would take alone.
_BUSY_SHARE_OF_TARGET = 0.8
_BUSY_TIMES_ALONE = 2.0
# Short steps are less efficient. So requests with looser targets are sent on sooner, which gathers
# the tight ones on a few workers and lets the others take long steps.
_BUSY_SHARE_OF_OTHERS_TARGET = 0.65
# A slower worker will do for a prompt if it needs no more than this share of the time left.
_SAFE_SHARE_OF_TIME = 0.5
_LATE_SHARE_OF_TIME = 0.85
# A worker this much slower than the fastest does not ask for prompts, since it would get none and
# they would only pile up on the others.
_LEAST_USEFUL_SHARE = 0.1
# A worker that has most of a prompt's KV already gets it unless another is clearly better.
_HEIR_DISCOUNT = 0.8


@dataclass(slots=True)
class Option:
    worker: Worker
    need: Claim
    cost_ms: float = 0.0
    lent: bool = False  # the phase is not this worker's own
    behind: bool = False  # the worker is not keeping up with the phase
    hungry: bool = True  # its next batch has budget left for this request
    reusable_tokens: int = 0
    share: float = 1.0  # of its time that its decodes leave for the prompt
    late: bool = False  # its first token would miss its target
    good_enough: bool = (
        False  # the request has a deadline, and a sooner place would gain it nothing
    )


def need_on(books: Books, request: Request, worker: Worker, decodes: bool) -> Option:
    blocks = blocks_to_start(books.settings, request, worker, decodes)
    return Option(worker, Claim(blocks, decodes, books.now_s))


def weigh(books: Books, request: Request, options: list[Option]) -> list[Option]:
    """Fills in the options. With no hungry worker among them the costs are not needed."""
    if request.attempt is None:
        rank = request.rank()
        ahead = [_prompts_ahead(option.worker, rank) for option in options]
        for option, prompts in zip(options, ahead, strict=True):
            option.lent = option.worker.role is Role.DECODE
            option.hungry = _is_hungry(books, option.worker, request, prompts)
        if any(option.hungry for option in options):
            for option, prompts in zip(options, ahead, strict=True):
                _weigh_prefill(books, request, option, prompts)
            fastest = max(option.share for option in options)
            for option in options:
                option.hungry &= option.share >= _LEAST_USEFUL_SHARE * fastest
    elif request.attempt.filled:
        for option in options:
            _weigh_decode(books, request, option)
    return options


def likely_decoder(books: Books, attempt: Attempt) -> Worker | None:
    """Where a prompt would be handed off to, if it were done now."""
    request, fleet = attempt.request, books.fleet
    workers = fleet.destinations(attempt) + [attempt.worker] * fleet.may_stay(attempt)
    options = [need_on(books, request, worker, decodes=True) for worker in workers]
    options = [o for o in options if o.worker.free_slots and o.need.blocks <= o.worker.free_blocks]
    for option in options:
        _weigh_decode(books, request, option)
    return best(shortlist(options)).worker if options else None


def shortlist(options: list[Option]) -> list[Option]:
    """Workers are lent only when those of the right role are all full or behind."""
    own = [option for option in options if not option.lent]
    return options if all(option.behind for option in own) else own


def best(options: list[Option]) -> Option:
    """The cheapest, unless that one is busy and one that would idle does just as well."""
    options = sorted(options, key=lambda option: (option.cost_ms, option.worker.kv.used))
    cheapest = options[0]
    if cheapest.hungry:
        return cheapest
    idle = (
        option
        for option in options
        if option.hungry
        and option.good_enough
        and option.reusable_tokens >= cheapest.reusable_tokens
    )
    return next(idle, cheapest)


def _prompts_ahead(worker: Worker, rank: Rank) -> list[Request]:
    prompts = [a.request for a in worker.prefilling if a.ordered < a.request.length]
    if worker.claims:
        prompts += [r for r in worker.claims if not (r.attempt and r.attempt.filled)]
    return [other for other in prompts if other.rank() < rank]


def _is_hungry(books: Books, worker: Worker, request: Request, ahead: list[Request]) -> bool:
    if worker.spec.self_paced:
        return _self_paced_backlog(worker, request) < 2 * worker.spec.batch_tokens
    if not (ahead and worker.takes_batch):
        return not ahead  # with its batches all in flight, a worker gets one prompt to have ready
    pace = pace_of(worker, books.now_s, books.settings)
    capped = max(1, int(books.settings.max_prompt_share * worker.spec.batch_tokens))
    taken = sum(min(other.unfilled_tokens, capped) for other in ahead)
    return taken < chunk_room(worker, pace, pace.shape, request, 0)


def _self_paced_backlog(worker: Worker, request: Request) -> int:
    """Prompt tokens ahead of it. A passthrough may show nothing until its end, so is left out."""
    rank = request.rank()
    prompts = (attempt.request for attempt in worker.prefilling)
    return sum(r.length for r in prompts if Feature.PASSTHROUGH not in r.needs and r.rank() < rank)


def _weigh_prefill(books: Books, request: Request, option: Option, ahead: list[Request]) -> None:
    """The cost is the time to its first token, plus the work that it adds for everyone else."""
    worker, timing = option.worker, option.worker.timing
    pace = pace_of(worker, books.now_s, books.settings)
    option.share = share = prefill_share(worker, pace, pace.steady_ms(request.urgency))
    option.reusable_tokens = worker.reusable_tokens(request)
    own_ms = timing.prefill_ms(option.reusable_tokens, request.length)
    ahead_ms = sum(timing.prefill_ms(r.length - r.unfilled_tokens, r.length) for r in ahead)
    wait_ms = max(0.0, worker.free_at_s - books.now_s) * 1e3 + ahead_ms / share
    first_token_ms = steady_ms = wait_ms + own_ms / share
    if request.ttft_slo_ms and not ahead:
        burst = prefill_share(worker, pace, pace.burst_ms(request.urgency))
        first_token_ms = wait_ms + own_ms / burst
    option.cost_ms = first_token_ms + own_ms

    if not option.lent:
        queued_tokens = max(0, books.queue.tokens - request.length) / len(books.fleet.parked)
        queued_ms = timing.prefill_ms(0, 1) * queued_tokens
        option.behind = wait_ms + queued_ms / share > books.settings.lend_after_ms
    if request.ttft_slo_ms and not request.output:
        left_ms = request.time_left_ms(books.now_s)
        option.late = first_token_ms > left_ms * _LATE_SHARE_OF_TIME
        option.good_enough = steady_ms <= _SAFE_SHARE_OF_TIME * left_ms or left_ms < own_ms


def _weigh_decode(books: Books, request: Request, option: Option) -> None:
    """The cost is the time of a step with it, plus a share of the wait for its first."""
    worker, timing = option.worker, option.worker.timing
    pace = pace_of(worker, books.now_s, books.settings)
    decodes, context_tokens, _, _ = pace.shape
    step_ms = timing.step_ms(StepShape(decodes + 1, context_tokens + request.length))
    wait_ms = max(0.0, worker.free_at_s - books.now_s) * 1e3
    if request.attempt and request.attempt.worker is not worker:
        wait_ms += timing.link.ms(request.length)
    # Where steps take about as long at any load, only the slots in use tell workers apart.
    load = worker.slots_used / worker.spec.max_sequences
    option.cost_ms = step_ms * (1 + load) + wait_ms / books.settings.grant_tokens
    if request.attempt and request.attempt.heir is worker:
        option.cost_ms *= _HEIR_DISCOUNT
    option.lent = worker.role is Role.PREFILL
    tightest_ms = pace.slack_for(inf).mean
    if tightest_ms < (request.tpot_slo_ms or inf):
        crowded = step_ms > _BUSY_SHARE_OF_OTHERS_TARGET * tightest_ms
        option.behind = crowded or not has_room(worker)
    elif request.tpot_slo_ms:
        option.behind = step_ms > _BUSY_SHARE_OF_TARGET * request.tpot_slo_ms
    else:
        option.behind = step_ms > _BUSY_TIMES_ALONE * timing.step_ms(StepShape(1, request.length))
