"""What all kinds of worker share: orders to stop, and the reading of reports."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

from scheduler_svc.core.messages import (
    CachedBlocks,
    ProtocolViolation,
    Report,
    Update,
    UpdateKind,
    WorkerSpec,
)
from scheduler_svc.core.preemption.modes import pause_if_backpressured
from scheduler_svc.core.state.entities import Attempt, Request, Worker
from scheduler_svc.core.state.lifecycle import State
from scheduler_svc.core.state.plan import Copy, Pause, Place, Pull, Release, SwapIn, SwapOut
from scheduler_svc.core.state.request import Outcome
from scheduler_svc.core.state.scheduler_state import SchedulerState

_ENDINGS = (UpdateKind.RELEASED, UpdateKind.FINISHED, UpdateKind.FAILED)


class BaseWorker(Worker):
    def __init__(self, spec: WorkerSpec, state: SchedulerState, cached: CachedBlocks) -> None:
        fleet, replan = state.fleet, state.next.replan
        super().__init__(
            spec, state.settings, state.answers, cached, fleet.prefixes, replan, fleet.touch
        )
        self._state = state

    def forget(self) -> None:
        """Drops what is large once it has left, as a cycle may keep the rest around for long."""
        self.steps.clear()
        self.kv.clear()
        self.host.kv.clear()
        self.host.take_dropped()

    # Orders

    def start(self, attempt: Attempt) -> None:
        request, state, source = attempt.request, self._state, attempt.request.source
        written, hand_off = len(request.output), not attempt.decodes
        flags = hand_off, bool(source), self._caches_answer(request)
        state.next.order(self, Place(attempt.id, request, written, attempt.hashes, *flags))
        if source:
            source.worker.set_leaving(source, True)
            attempt.prefilled, attempt.awaits = True, UpdateKind.PULLED
            state.begin_transfer(request, self._pull_timeout_s(request))
            pull = Pull(attempt.id, source.worker, source.id, request.length - 1, source.ticket)
            state.next.order(self, pull)

    def grant(self, attempts: Sequence[Attempt], positions: list[int]) -> None:
        """It runs for every sequence once in each half grant, so its loop makes few calls."""
        size, half = self.spec.block_tokens, self.settings.grant_tokens // 2
        grown_blocks, growth_tokens = 0, self.growth.tokens
        for attempt, position in zip(attempts, positions, strict=True):
            request = attempt.request
            last = request.limit - 1
            attempt.granted = position
            if (blocks := -(-position // size)) > attempt.blocks:
                grown_blocks += blocks - attempt.blocks
                attempt.blocks = blocks
            if (granted_away := attempt.forecast_tokens - (-(-last // size) - blocks) * size) > 0:
                attempt.forecast_tokens -= granted_away
                growth_tokens[request.ignore_eos] -= granted_away
            if attempt.prefilled and not attempt.awaits:
                attempt.check_at = written = position - request.prompt_tokens
                attempt.renew_at = written - half if position < last else written
            if request.flow.tenant.settings.kv_quota_tokens:
                self._state.tenants.charge(request, True)
        self.kv.grow(grown_blocks)
        self.slack_cache.stale = True
        self._touch(self)

    def order(self, attempt: Attempt, confirmation: UpdateKind) -> None:
        attempt.awaits = confirmation
        if confirmation is UpdateKind.SWAPPED_IN:
            self._state.next.order(self, SwapIn(attempt.id))
            return
        if confirmation is UpdateKind.PAUSED:
            self._state.next.order_stop(attempt, Pause(attempt.id))
        elif confirmation is UpdateKind.SWAPPED_OUT:
            self._hold_on_host(attempt, attempt.blocks)
            attempt.leaving = attempt.decodes = True  # it can come back only here
            self._state.next.order_stop(attempt, SwapOut(attempt.id))
        else:
            attempt.leaving, attempt.renew_at, attempt.check_at = True, 0, 0
            self._order_release(attempt)
            self._replan()
        self.reindex(attempt)

    def order_batches(self) -> None:
        """Cuts its prompts into as many batches as it takes now."""

    def _caches_answer(self, request: Request) -> bool:
        return self.spec.can_cache_answers and request.hash_answer is not None

    def _order_release(self, attempt: Attempt) -> None:
        self._state.next.order_stop(attempt, Release(attempt.id))

    def _watch_grant(self, attempt: Attempt) -> None:
        """For one that has begun to decode. Until half its grant is left, no token is checked."""
        BaseWorker.grant(self, [attempt], [attempt.granted])

    @abstractmethod
    def _pull_timeout_s(self, request: Request) -> float: ...

    # What it owes

    def outstanding(self) -> Iterator[object]:
        """A name for each thing that it has yet to report. Transfers have their own timers."""
        for attempt in self.stopping:
            if attempt.awaits and not attempt.request.owner:  # that one has nowhere else to go
                yield (attempt.id, attempt.awaits, attempt.request.preemptions, attempt.granted)

    def longest_batch_s(self) -> float:
        return 0.0

    # Reports

    def read(self, report: Report) -> None:
        """Checks a report against what was ordered, and enters it. Raises ProtocolViolation."""
        if len(report.attempts) != len(report.token_ids):
            counts = f"{len(report.attempts)} attempts and {len(report.token_ids)} token_ids"
            raise ProtocolViolation(f"a report has {counts}")
        self._check(report)
        completed: list[Request] = []
        try:
            self._read_output(report, completed)
            for update in report.updates:
                self._read_update(update, report)
        finally:
            for request in completed:  # normally the worker has said so by now
                if request.state is not State.ENDED:
                    self._state.end(request, Outcome.FINISHED)
        for copied in report.copies:
            self._state.cache.read(self, copied, self._state.now_s)
        if report.runs or report.attempts or report.relayed or report.step or report.batch:
            self._read_step(report)

    @abstractmethod
    def _check(self, report: Report) -> None:
        """All that can be checked before anything is believed."""

    @abstractmethod
    def _read_output(self, report: Report, completed: list[Request]) -> None:
        """Adds the requests that reach their limit to `completed`, even if it then raises."""

    @abstractmethod
    def _may_finish(self, attempt: Attempt, report: Report) -> bool: ...

    def _read_step(self, report: Report) -> None:
        self._state.next.note_stepped(self)
        self.slack_cache.stale = True
        if report.step is not None:
            self.steps.append(report.step)
            self.timing.observe(report.step)

    def _require_known(self, attempt_ids: set[int]) -> None:
        if not self.attempts.keys() >= attempt_ids:
            unknown = min(attempt_ids - self.attempts.keys())
            raise ProtocolViolation(
                f"attempt {unknown} was never placed here, or has already ended"
            )

    def _read_update(self, update: Update, report: Report) -> None:
        self._require_known({update.attempt})
        attempt, state = self.attempts[update.attempt], self._state
        if update.kind in _ENDINGS:
            self._ended(attempt, update, report)
            return
        if attempt.released:
            return  # it crossed the order to release
        if update.kind is UpdateKind.PREFILLED:
            self._ready_to_hand_off(attempt, update.ticket)
            return
        confirms = UpdateKind.PULLED if update.kind is UpdateKind.PULL_FAILED else update.kind
        if confirms is not attempt.awaits:
            raise ProtocolViolation(f"attempt {attempt.id} is reported {update.kind}, unasked")
        attempt.awaits = None
        self._touch(self)
        self._replan()
        if confirms is UpdateKind.PULLED or (self.stepped and confirms is not UpdateKind.PAUSED):
            state.next.plan.copies.append(
                Copy(update.kind, update.copied_tokens, update.duration_ms)
            )
        if update.kind is UpdateKind.PULL_FAILED:
            state.fail_transfer(attempt.request, f"its transfer failed: {update.error}")
        elif update.kind in (UpdateKind.PAUSED, UpdateKind.SWAPPED_OUT):
            self._stopped(attempt, update)
        else:
            self._arrived(attempt, update)

    def _ended(self, attempt: Attempt, update: Update, report: Report) -> None:
        request, finished = attempt.request, update.kind is UpdateKind.FINISHED
        if finished and not self._may_finish(attempt, report):
            raise ProtocolViolation(f"attempt {attempt.id} is reported finished with no last token")
        # What a passthrough wrote after it was preempted has been discarded, so it starts again.
        counts = (attempt.current or request.source is attempt) and not (
            request.opaque and attempt.released
        )
        if counts and (finished or request.length == request.limit):
            self._finished(attempt)
        elif counts and update.kind is UpdateKind.FAILED:
            self.close(attempt)
            outcome = Outcome.INVALID if update.invalid else Outcome.FAILED
            self._state.end(request, outcome, f"{self.name} could not run it: {update.error}")
        else:
            self._state.lose(attempt)

    def _finished(self, attempt: Attempt) -> None:
        self.close(attempt)
        self._state.end(attempt.request, Outcome.FINISHED)

    def _ready_to_hand_off(self, attempt: Attempt, ticket: bytes) -> None:
        raise ProtocolViolation(f"attempt {attempt.id} is reported prefilled, unasked")

    def _stopped(self, attempt: Attempt, update: Update) -> None:
        swapped = update.kind is UpdateKind.SWAPPED_OUT
        attempt.granted = attempt.revoked = attempt.renew_at = attempt.check_at = 0
        if swapped:
            attempt.leaving = False
            self.timing.host.observe(update.copied_tokens, update.duration_ms)
        elif not attempt.prefilled:
            attempt.missed = True
            attempt.rewind_if_missed()
        self.vacate(attempt, blocks=swapped)
        self._state.set_state(attempt.request, State.SWAPPED if swapped else State.PAUSED)

    def _arrived(self, attempt: Attempt, update: Update) -> None:
        request = attempt.request
        rate = self.timing.link if request.source else self.timing.host
        rate.observe(update.copied_tokens, update.duration_ms)
        if request.source:
            self._state.end_transfer(request)
        self._hold_on_host(attempt, 0)
        self.kv.mark_written(attempt.hashes, len(attempt.hashes))
        self._watch_grant(attempt)
        self._state.set_state(request, State.DECODING)
        pause_if_backpressured(self._state, request)
