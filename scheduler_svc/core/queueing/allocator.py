"""Takes one waiting request through the stages: filter, score, victims if none has room, bind."""

from collections import defaultdict

from scheduler_svc.core.placement import score
from scheduler_svc.core.placement.bind import bind
from scheduler_svc.core.placement.filter import Holdback, filter_workers
from scheduler_svc.core.preemption import victims
from scheduler_svc.core.preemption.modes import preempt
from scheduler_svc.core.state.entities import Request, Worker
from scheduler_svc.core.state.reasons import Cause, Displaced, Wait
from scheduler_svc.core.state.scheduler_state import SchedulerState
from scheduler_svc.core.state.view import Candidate


class Allocator:
    """Lasts for one pass over the queues, and holds room back for those who still wait."""

    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self._holdbacks: defaultdict[Worker, Holdback] = defaultdict(Holdback)
        for worker in state.fleet:
            if growing := worker.grants.out_of_blocks:
                first = growing[0].request
                self._holdbacks[worker] = Holdback(len(growing), 0, first.urgency, first)

    def allocate(self, request: Request, workers: dict[Worker, bool]) -> Wait | None:
        """Starts it, or reserves the room that its victims will free. Otherwise says why not."""
        state = self._state
        candidates = [Candidate.of(request, *where) for where in workers.items()]
        fit, full, waits = filter_workers(state, request, candidates, self._holdbacks)
        if fit:
            fit = score.shortlist(score.score(state, request, fit))
            if full and all(candidate.late for candidate in fit):
                in_time = [c for c in score.score(state, request, full) if not c.late]
                if self._preempt(request, in_time):
                    return None
            return self._bind(request, fit)
        if self._preempt(request, score.score(state, request, full)):
            return None
        wait = min(waits, key=lambda wait: (wait.cause is Cause.BEHIND, wait.short_blocks))
        if wait.cause is not Cause.SUSPECT:
            self._close(request, candidates, wait.worker)
        return wait

    def _bind(self, request: Request, candidates: list[Candidate]) -> Wait | None:
        """Binding a prompt late keeps the order open, so it waits until some worker wants one."""
        best = score.best(candidates)
        if any(candidate.wants_prompt for candidate in candidates):
            bind(self._state, request, best.worker, best.decodes)
            return None
        self._holdbacks[best.worker].blocks += best.blocks
        self._holdbacks[best.worker].slots += 1
        return Wait(Cause.BATCH_BUDGET, best.worker.name)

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
            holdback = self._holdbacks[worker]
            urgency = request.preemptor_priority if worker.name == nearest else request.urgency
            if urgency < holdback.closed_from:
                holdback.closed_from, holdback.behind = urgency, request
