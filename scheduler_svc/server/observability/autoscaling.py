"""How many workers of each role a model's load needs. docs/operating.md has the formula."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from math import ceil
from statistics import fmean, median
from typing import NamedTuple

from baton.costs import StepShape
from scheduler_svc.core.messages import Role
from scheduler_svc.core.state.entities import Worker
from scheduler_svc.core.state.scheduler_state import SchedulerState

CATCH_UP_S = 30.0
SAMPLES = 60  # one a second
GROW_ABOVE = 0.8
SHRINK_BELOW = 0.65


class Rates(NamedTuple):
    """Each is for one second."""

    ended: float = 0.0
    finished: float = 0.0
    began: float = 0.0
    prompt_tokens: float = 0.0  # of the requests that began
    prefilled_tokens: float = 0.0
    output_tokens: float = 0.0


class Demand:
    """Turns needs, which jump about, into counts to scale on."""

    def __init__(self) -> None:
        self.wanted = dict.fromkeys(Role, 1)
        self._needs = {role: deque[float](maxlen=SAMPLES) for role in Role}

    def sample(self, state: SchedulerState, rates: Rates) -> None:
        """With no worker to measure against, the counts stay as they are."""
        if workers := state.fleet.healthy:
            prefill, decode = prefill_need(state, rates), decode_need(state, rates)
            needs = {Role.PREFILL: prefill, Role.DECODE: decode, Role.MIXED: prefill + decode}
            for role, need in needs.items():
                self.add(role, need, sum(worker.spec.role is role for worker in workers))

    def add(self, role: Role, need: float, present: int) -> None:
        needs = self._needs[role]
        needs.append(need)
        mean = fmean(needs)
        wanted = max(1, ceil(mean / GROW_ABOVE), min(self.wanted[role], ceil(mean / SHRINK_BELOW)))
        # A scheduler that has just started has seen too little to send any worker away.
        self.wanted[role] = wanted if len(needs) == SAMPLES else max(wanted, present)


def prefill_need(state: SchedulerState, rates: Rates) -> float:
    """The workers that the prompts would keep fully busy, wherever they really ran."""
    requests, tokens = _backlog(state)
    tokens_per_s = rates.prefilled_tokens + tokens / CATCH_UP_S
    prompts = rates.began + requests / CATCH_UP_S
    length = max(1, round((rates.prompt_tokens + tokens / CATCH_UP_S) / (prompts or 1)))
    workers = _of_role(state, Role.PREFILL)
    token_ms = fmean(worker.timing.prefill_ms(0, length) for worker in workers) / length
    return tokens_per_s * token_ms / 1000


def decode_need(state: SchedulerState, rates: Rates) -> float:
    """The workers that the answers would fill, wherever they really run."""
    answers = [attempt.request for worker in state.fleet for attempt in worker.decoding]
    unstarted, tokens = _backlog(state)
    waiting = unstarted + state.waiting - state.tenants.backlog.requests
    # Little's law gives the time of an answer, and so how many can have one slot in turn.
    answer_s = len(answers) / rates.finished if rates.finished else CATCH_UP_S
    sequences = len(answers) + max(0, waiting) * min(1.0, answer_s / CATCH_UP_S)
    if answers:
        length = fmean(request.length for request in answers)
        kv_tokens = sum(map(_decoding_kv_tokens, state.fleet)) / len(answers)
    else:
        length = kv_tokens = tokens / (unstarted or 1)
    targets_ms = [request.tpot_slo_ms for request in answers if request.tpot_slo_ms]
    target_ms = median(targets_ms) if targets_ms else None
    workers = _of_role(state, Role.DECODE)
    return sequences / fmean(_holds(worker, length, kv_tokens, target_ms) for worker in workers)


def _holds(worker: Worker, length: float, kv_tokens: float, target_ms: float | None) -> float:
    """How many such sequences it has slots, KV and time for."""

    def step_ms(decodes: int) -> float:
        return worker.timing.step_ms(StepShape(decodes, round(decodes * length)))

    spec = worker.spec
    most = spec.max_sequences
    if target_ms is not None:  # if it cannot be met even alone, more workers would not help
        most = bisect_right(range(1, most + 1), target_ms, key=step_ms) or most
    return max(1.0, min(most, spec.kv_blocks * spec.block_tokens / max(1.0, kv_tokens)))


def _decoding_kv_tokens(worker: Worker) -> int:
    blocks = sum(attempt.blocks for attempt in worker.decoding)  # counts shared ones many times
    return min(blocks, worker.kv.used) * worker.spec.block_tokens


def _backlog(state: SchedulerState) -> tuple[int, int]:
    """Requests and tokens that have not started, less those that a quota holds back."""
    requests, tokens = state.tenants.backlog.requests, state.tenants.backlog.tokens
    for name, settings in state.settings.tenants.items():
        tenant = state.tenants.find(name) if settings.kv_quota_tokens else None
        if tenant and tenant.backlog.requests:
            needed = tenant.kv_tokens + tenant.backlog.tokens
            if needed > (settings.kv_quota_tokens or 0):
                requests -= tenant.backlog.requests
                tokens -= tenant.backlog.tokens
    return requests, tokens


def _of_role(state: SchedulerState, role: Role) -> Sequence[Worker]:
    workers = state.fleet.healthy
    return [worker for worker in workers if worker.role in (role, Role.MIXED)] or workers
