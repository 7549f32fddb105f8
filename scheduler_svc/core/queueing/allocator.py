"""Takes one waiting request through the stages: filter, score, victims if none has room, bind."""

from collections.abc import Callable

from scheduler_svc.core.placement import affinity, score, shortlist
from scheduler_svc.core.placement.bind import bind
from scheduler_svc.core.placement.eligibility import Eligible
from scheduler_svc.core.placement.filter import Filtered, Holdback, filter_workers
from scheduler_svc.core.preemption import victims
from scheduler_svc.core.preemption.modes import preempt
from scheduler_svc.core.state.entities import Request, Worker
from scheduler_svc.core.state.reasons import Cause, Displaced, Wait
from scheduler_svc.core.state.scheduler_state import SchedulerState
from scheduler_svc.core.state.view import Candidate
from scheduler_svc.core.tiers import saves


class Allocator:
    """Lasts for one pass over the queues, and holds room back for those who still wait."""

    def __init__(self, state: SchedulerState, skipped: Callable[[Worker], bool]) -> None:
        """`skipped` says of a worker that the pass leaves its own queues out."""
        self._state = state
        self._skipped = skipped
        self._holdbacks: dict[Worker, Holdback] = {}

    def allocate(self, request: Request, eligible: Eligible) -> Wait | None:
        """Starts it, or reserves the room that its victims will free. Otherwise says why not."""
        state = self._state
        candidates = shortlist.likeliest(state, request, eligible)
        fit, full, waits = self._weigh(request, candidates)
        if all(candidate.late for candidate in fit):
            more = shortlist.fallbacks(state, request, eligible, candidates)
            more_fit, more_full, more_waits = self._weigh(request, more)
            candidates += more
            fit, full, waits = fit + more_fit, full + more_full, waits + more_waits
        if fit:
            if request.attempt:  # an answer that has begun waits for a save only if it must
                fit = [c for c in fit if not self._would_spoil(request, c)] or fit
            fit = score.own_role_first(fit)
            if full and all(candidate.late for candidate in fit):
                in_time = [c for c in score.score(state, request, full) if not c.late]
                if self._preempt(request, in_time):
                    return None
            wait = self._wait_for_prefix(request, fit, candidates, waits) if waits else None
            return wait or self._bind(request, fit)
        if self._preempt(request, score.score(state, request, full)):
            return None
        wait = min(waits, key=_telling)
        # The room that it may not use is open to those behind it that may.
        barred = {each.worker for each in waits if each.cause is Cause.HEADROOM}
        for candidate in candidates:
            self._holdbacks[candidate.worker].headroom |= candidate.worker.name in barred
        if wait.cause is not Cause.SUSPECT:
            usable = [each for each in candidates if each.worker.name not in barred]
            self._close(request, usable, wait.worker)
        return wait

    def _weigh(self, request: Request, candidates: list[Candidate]) -> Filtered:
        """Those that fit come scored."""
        state = self._state
        for candidate in candidates:
            holdback = self._holdback(worker := candidate.worker)
            waiter = state.queues.resumable[worker].first() if self._skipped(worker) else None
            if waiter and waiter.rank() < request.rank():  # it failed when the worker last changed
                holdback.close(waiter.urgency, waiter)
        filtered = filter_workers(state, request, candidates, self._holdbacks)
        score.score(state, request, filtered.fit)
        return filtered

    def _holdback(self, worker: Worker) -> Holdback:
        if (holdback := self._holdbacks.get(worker)) is None:
            holdback = self._holdbacks[worker] = Holdback()
            if growing := worker.grants.out_of_blocks:
                holdback.blocks = len(growing)
                holdback.close(growing[0].request.urgency, growing[0].request)
        return holdback

    def _wait_for_prefix(
        self, request: Request, fit: list[Candidate], candidates: list[Candidate], waits: list[Wait]
    ) -> Wait | None:
        """It keeps its place at that server alone, and those behind it may use the others."""
        home = affinity.server_to_wait_for(self._state, request, fit, candidates, waits)
        if home is None:
            return None
        self._holdback(home).close(request.urgency, request)
        self._state.next.replan_later()
        return Wait(Cause.PREFIX, home.name)

    def _bind(self, request: Request, candidates: list[Candidate]) -> Wait | None:
        """Binding a prompt late keeps the order open, so it waits until some worker wants one."""
        best = score.best(candidates)
        if not any(candidate.wants_prompt for candidate in candidates):
            cause = Cause.BATCH_BUDGET
        elif saves.save_first(self._state, request, best.worker, best.blocks):
            cause = Cause.OFFLOAD
        else:
            bind(self._state, request, best.worker, best.decodes)
            return None
        self._holdbacks[best.worker].blocks += best.blocks
        self._holdbacks[best.worker].slots += 1
        return Wait(cause, best.worker.name)

    def _would_spoil(self, request: Request, candidate: Candidate) -> bool:
        return saves.would_spoil(self._state, request, candidate.worker, candidate.blocks)

    def _preempt(self, request: Request, candidates: list[Candidate]) -> bool:
        state = self._state
        choices = [
            (found, each)
            for each in candidates
            if each.wants_prompt
            and (found := victims.to_start(state, request, each, self._holdbacks[each.worker]))
        ]
        if not choices:
            return False
        chosen, best = min(choices, key=lambda c: (c[1].late, c[0].harm(state.now_s), c[1].cost_ms))
        displaced = chosen.for_blocks + chosen.for_slot
        if not state.next.can_evict(displaced):
            return False
        state.nominate(request, best)
        names = tuple(attempt.request.ref() for attempt in displaced)
        reason = Displaced(names, chosen.short_blocks) if displaced else None
        state.note_wait(request, Wait(Cause.CLAIMED, best.worker.name), reason)
        for attempt in chosen.for_blocks:
            preempt(state, attempt, request, chosen.short_blocks, for_growth=False)
        for attempt in chosen.for_slot:
            preempt(state, attempt, request, 0, for_growth=False)
        return True

    def _close(self, request: Request, candidates: list[Candidate], nearest: str) -> None:
        """Keeps the room that comes free from those behind it, unless they are more urgent.

        Its own worker is closed too, so that prefill stops when decode is full. One that is
        escalated and still found no victims closes the worker that lacks least to everybody.
        """
        own = [request.attempt.worker] if request.attempt else []
        for worker in (*own, *(candidate.worker for candidate in candidates)):
            urgency = request.preemptor_priority if worker.name == nearest else request.urgency
            self._holdback(worker).close(urgency, request)


def _telling(wait: Wait) -> tuple[bool, bool, int]:
    """The first by this stands for all of a request's reasons."""
    return (wait.cause is not Cause.HEADROOM, wait.cause is Cause.BEHIND, wait.short_blocks)
