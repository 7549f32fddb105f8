"""How long a worker's next step may take before its decodes suffer."""

from dataclasses import dataclass, field
from math import inf

from baton.costs import StepShape
from scheduler_svc.core.request import Request
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.worker import Worker

# Predictions err, so each token is aimed this share of its target early.
_MARGIN = 0.2
# A decode this far behind its target no longer keeps prompts waiting while it catches up.
_HOPELESS_MS = 500.0
# About how many steps a prompt in a hurry takes.
_BURST_STEPS = 3
_RECENT_S = 0.03
# A smaller chunk is not worth a batch.
LEAST_CHUNK_TOKENS = 16


@dataclass(slots=True)
class Slack:
    """The longest steps that some decodes with targets can afford, in milliseconds."""

    next: float = inf  # one step, if all the later ones take `mean`
    utmost: float = inf  # one step, if the later ones go without chunks for a while
    mean: float = inf
    sure: float = inf  # one step, even if an answer ends with it

    def meet(self, other: "Slack") -> "Slack":
        return Slack(
            min(self.next, other.next),
            min(self.utmost, other.utmost),
            min(self.mean, other.mean),
            min(self.sure, other.sure),
        )


_NO_LIMIT = Slack()


@dataclass(slots=True)
class Pace:
    """The decodes of the step that a batch ordered now would join."""

    shape: StepShape
    plain_ms: float  # that step with no chunks
    stall_ms: float  # the longest step that is not felt as a stall
    slacks: dict[int, Slack]  # by urgency
    untargeted: float  # the urgency of the most urgent decode that has no target
    shares: dict[float, float] = field(default_factory=dict)  # see prefill_share

    def slack_for(self, urgency: float) -> Slack:
        """Decodes that are less urgent than a prompt have no say in its chunks.

        Those that are more urgent take no risk for it.
        """
        least = _NO_LIMIT
        for level, slack in self.slacks.items():
            if level < urgency:
                slack = Slack(slack.sure, slack.sure, slack.mean, slack.sure)
            if level <= urgency:
                least = slack if least is _NO_LIMIT else least.meet(slack)
        return least

    def comfort_ms(self, urgency: float) -> float:
        """The limit that holds with or without targets."""
        doubled = self.untargeted < inf and self.untargeted <= urgency
        return 2 * self.plain_ms if doubled else self.stall_ms

    def steady_ms(self, urgency: float) -> float:
        """The steps that a prompt of this urgency can have for as long as it likes."""
        return min(self.comfort_ms(urgency), self.slack_for(urgency).mean)

    def burst_ms(self, urgency: float) -> float:
        """The steps that it can have for a moment."""
        slack = self.slack_for(urgency)
        mean_ms = (slack.utmost + (_BURST_STEPS - 1) * slack.mean) / _BURST_STEPS
        return min(self.comfort_ms(urgency), mean_ms)


def pace_of(worker: Worker, now_s: float, settings: CoreSettings) -> Pace:
    """Good enough to compare workers by. It may be a step or so old."""
    if worker.pace and worker.decoding and now_s < worker.pace_measured_s + _RECENT_S:
        return worker.pace
    return exact_pace_of(worker, now_s, settings)


def exact_pace_of(worker: Worker, now_s: float, settings: CoreSettings) -> Pace:
    if worker.pace is None or worker.pace_changed:
        worker.pace = _measure(worker, max(now_s, worker.free_at_s), settings)
        worker.pace_changed, worker.pace_measured_s = False, now_s
    return worker.pace


def chunk_room(
    worker: Worker, pace: Pace, shape: StepShape, prompt: Request, start: int, hurry: bool = False
) -> int:
    """How many tokens of `prompt` may join a step that already has `shape`."""
    largest = worker.timing.largest_chunk
    # Only a target can stop a prompt altogether, and not even that once it is promoted.
    least = 0 if shape.chunk_tokens else min(LEAST_CHUNK_TOKENS, worker.spec.batch_tokens)
    slack, comfort_ms = pace.slack_for(prompt.urgency), pace.comfort_ms(prompt.urgency)
    slack_ms = slack.utmost if hurry else slack.next
    if slack_ms >= comfort_ms:
        return max(least, largest(shape, start, comfort_ms))
    return max(least if prompt.promoted else 0, largest(shape, start, slack_ms))


def prefill_share(worker: Worker, pace: Pace, step_ms: float) -> float:
    """How fast it prefills beside its decodes in steps of `step_ms`, where 1 is as if alone."""
    if not pace.shape.decodes:
        return 1.0
    if step_ms not in pace.shares:
        timing = worker.timing
        tokens = max(1, timing.largest_chunk(pace.shape, 0, step_ms))
        taken_ms = timing.step_ms(pace.shape.with_chunk(0, tokens))
        pace.shares[step_ms] = timing.prefill_ms(0, tokens) / taken_ms
    return pace.shares[step_ms]


def _measure(worker: Worker, start_s: float, settings: CoreSettings) -> Pace:
    """Walks over the decodes, which is why the result is cached."""
    decodes = context_tokens = 0
    untargeted = inf
    targeted: list[Request] = []
    for attempt in worker.decoding:
        request = attempt.request
        length = request.prompt_tokens + len(request.output)
        if attempt.granted >= length:
            decodes += 1
            context_tokens += length
            if request.tpot_slo_ms:
                targeted.append(request)
            elif request.urgency < untargeted:
                untargeted = request.urgency
    joining = [  # their last chunks are in flight
        attempt.request
        for attempt in worker.prefilling
        if attempt.decodes and attempt.ordered == attempt.request.length
    ]
    context_tokens += sum(request.length for request in joining)
    shape = StepShape(decodes + len(joining), context_tokens)
    plain_ms = worker.timing.step_ms(shape) if shape.decodes else 0.0
    stall_ms = max(settings.max_stall_ms, 2 * plain_ms)
    if not shape.decodes:  # an urgent arrival waits for this step, however long its context
        stall_ms = max(stall_ms, worker.timing.full_batch_ms)
    pace = Pace(shape, plain_ms, stall_ms, {}, untargeted)

    reach = worker.answers.nearly_all_reach
    for request in joining:
        if request.tpot_slo_ms:
            slack_ms = request.tpot_slo_ms * (1 - _MARGIN)
            _tighten(pace, request, slack_ms, len(request.output) + 1, reach(request.urgency))
    slacks, ahead = pace.slacks, worker.steps_ahead - _MARGIN
    for request in reversed(targeted):  # the newest have the least slack, and the rest then pass
        tpot_ms, written = request.tpot_slo_ms, len(request.output)
        slack_ms = (request.pace_origin_s - start_s) * 1e3 + tpot_ms * (written + ahead)
        least = slacks.get(request.urgency)
        if least is None or slack_ms < least.utmost or tpot_ms < least.mean:
            _tighten(pace, request, slack_ms, written + worker.steps_ahead, reach(request.urgency))
    return pace


def _tighten(pace: Pace, request: Request, slack_ms: float, token: int, horizon: int) -> None:
    """Counts a decode whose token number `token` is due `slack_ms` after the step's start."""
    tpot_ms, plain_ms = request.tpot_slo_ms, pace.plain_ms
    if slack_ms < plain_ms and (tpot_ms <= plain_ms or slack_ms < -_HOPELESS_MS):
        pace.untargeted = min(pace.untargeted, request.urgency)
        return
    next_ms = utmost_ms = slack_ms
    if token < horizon:
        # The target is a mean, so a delay can be made up over the tokens that the answer is all
        # but sure to have. Without this, each hand-off would stop all chunks for a while.
        later = max(0, min(horizon, request.limit - request.prompt_tokens) - token - 1)
        next_ms = max(slack_ms, (slack_ms + later * tpot_ms) / (later + 1))
        utmost_ms = max(next_ms, slack_ms + later * (tpot_ms - plain_ms))
    least = pace.slacks.get(request.urgency)
    if least is None:
        pace.slacks[request.urgency] = Slack(next_ms, utmost_ms, tpot_ms, slack_ms)
        return
    if next_ms < least.next:
        least.next = next_ms
    if utmost_ms < least.utmost:
        least.utmost = utmost_ms
    if tpot_ms < least.mean:
        least.mean = tpot_ms
    if slack_ms < least.sure:
        least.sure = slack_ms
