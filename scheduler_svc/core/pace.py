"""How long a worker's next step may take before its decodes suffer."""

from dataclasses import dataclass
from math import inf

from baton.costs import StepShape
from scheduler_svc.core.request import Request
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.worker import Worker

# Predictions err, so each token is aimed this share of its target early.
_MARGIN = 0.2
# A decode this far behind its target no longer keeps prompts waiting while it catches up.
_HOPELESS_MS = 500.0
# A smaller chunk is not worth a batch.
LEAST_CHUNK_TOKENS = 16


@dataclass(slots=True)
class Pace:
    """The decodes of the step that a batch ordered now would join."""

    shape: StepShape
    plain_ms: float  # that step with no chunks
    stall_ms: float  # the longest step that is not felt as a stall
    sustained_ms: float  # the longest that steps can be on average
    slack_ms: dict[int, float]  # the least among the decodes that have a target, by urgency
    untargeted: float  # the urgency of the most urgent one that has none

    def slack_for(self, prompt: Request) -> float:
        """What decodes with targets can spare. Those less urgent than the prompt have no say."""
        if prompt.overdue:
            return inf
        return min((ms for u, ms in self.slack_ms.items() if u <= prompt.urgency), default=inf)

    def comfort_for(self, prompt: Request) -> float:
        """The limit that holds with or without targets."""
        return 2 * self.plain_ms if self.untargeted <= prompt.urgency else self.stall_ms


def pace_of(worker: Worker, now_s: float, settings: CoreSettings) -> Pace:
    if worker.pace is None:
        worker.pace = _measure(worker, max(now_s, worker.free_at_s), settings)
    return worker.pace


def chunk_room(worker: Worker, pace: Pace, shape: StepShape, prompt: Request, start: int) -> int:
    """How many tokens of `prompt` may join a step that already has `shape`."""
    largest = worker.timing.largest_chunk
    # Only a target can stop a prompt altogether.
    least = 0 if shape.chunk_tokens else min(LEAST_CHUNK_TOKENS, worker.spec.batch_tokens)
    room = max(least, largest(shape, start, pace.comfort_for(prompt)))
    slack_ms = pace.slack_for(prompt)
    return room if slack_ms == inf else min(room, largest(shape, start, slack_ms))


def _measure(worker: Worker, start_s: float, settings: CoreSettings) -> Pace:
    decodes = context_tokens = 0
    untargeted = inf
    targeted: list[tuple[Request, float]] = []
    ahead = worker.steps_ahead - _MARGIN
    for attempt in worker.decoding:
        request = attempt.request
        written = len(request.output)
        length = request.prompt_tokens + written
        if attempt.granted < length:
            continue
        decodes += 1
        context_tokens += length
        if tpot_ms := request.tpot_slo_ms:
            slack_ms = (request.pace_origin_s - start_s) * 1e3 + tpot_ms * (written + ahead)
            targeted.append((request, slack_ms))
        elif request.urgency < untargeted:
            untargeted = request.urgency
    for attempt in worker.prefilling:  # those whose last chunk is in flight will be decoding
        request = attempt.request
        if attempt.decodes and attempt.ordered == request.length and request.tpot_slo_ms:
            decodes += 1
            context_tokens += request.length
            targeted.append((request, request.tpot_slo_ms * (1 - _MARGIN)))

    shape = StepShape(decodes, context_tokens)
    plain_ms = worker.timing.step_ms(shape) if decodes else 0.0
    sustained_ms = stall_ms = max(settings.max_stall_ms, 2 * plain_ms) if decodes else inf
    slack: dict[int, float] = {}
    for request, slack_ms in targeted:
        urgency, tpot_ms = request.urgency, request.tpot_slo_ms
        if slack_ms < plain_ms and (tpot_ms <= plain_ms or slack_ms < -_HOPELESS_MS):
            untargeted = min(untargeted, urgency)
            continue
        if slack_ms < slack.get(urgency, inf):
            slack[urgency] = slack_ms
        if tpot_ms < sustained_ms:
            sustained_ms = tpot_ms
    if untargeted < inf:
        sustained_ms = min(sustained_ms, 2 * plain_ms)
    return Pace(shape, plain_ms, stall_ms, sustained_ms, slack, untargeted)
