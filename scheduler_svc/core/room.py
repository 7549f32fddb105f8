"""Finds a waiting request room: free room first, and otherwise room that others must yield."""

from collections import defaultdict
from math import inf

from scheduler_svc.core import admission, placement, victims
from scheduler_svc.core.admission import Kept
from scheduler_svc.core.books import Books
from scheduler_svc.core.placement import Option
from scheduler_svc.core.preemption import preempt
from scheduler_svc.core.reasons import Cause, Displaced, Wait
from scheduler_svc.core.request import Request
from scheduler_svc.core.starting import start
from scheduler_svc.core.worker import Worker


class Room:
    """Lasts for one pass over the queues, and remembers what is kept for those who still wait."""

    def __init__(self, books: Books) -> None:
        self._books = books
        self._kept: defaultdict[Worker, Kept] = defaultdict(Kept)
        for worker in books.fleet:
            if worker.starving:
                first = worker.starving[0].request
                self._kept[worker] = Kept(len(worker.starving), 0, first.urgency, first)

    def find(self, request: Request, workers: dict[Worker, bool]) -> Wait | None:
        """Starts it or claims room for it. Otherwise says why not."""
        books = self._books
        options = [placement.need_on(books, request, *where) for where in workers.items()]
        roomy: list[Option] = []
        full: list[Option] = []
        waits: list[Wait] = []
        for option in options:
            worker, need, kept = option.worker, option.need, self._kept[option.worker]
            if wait := admission.barred(worker, request, kept):
                waits.append(wait)
                continue
            wait = admission.lack_now(worker, need, kept)
            if wait and not _could_be_freed(books, worker, request):
                waits.append(wait)
            elif later := admission.lack_later(books, worker, request, need):
                waits.append(wait or later)
            elif wait:
                waits.append(wait)
                full.append(option)
            else:
                roomy.append(option)

        if roomy:
            roomy = placement.shortlist(placement.weigh(books, request, roomy))
            if full and all(option.late for option in roomy):
                in_time = [o for o in placement.weigh(books, request, full) if not o.late]
                if self._preempt(request, in_time):
                    return None
            return self._start(request, roomy)
        if self._preempt(request, placement.weigh(books, request, full)):
            return None
        wait = min(waits, key=lambda wait: (wait.cause is Cause.BEHIND, wait.short_blocks))
        if wait.cause is not Cause.SUSPECT:
            self._close(request, options)
        return wait

    def _start(self, request: Request, options: list[Option]) -> Wait | None:
        """Binding a prompt late keeps the order open, so it waits until some worker wants one."""
        best = placement.best(options)
        if any(option.hungry for option in options):
            start(self._books, request, best.worker, best.need.decodes)
            return None
        self._keep(best)
        return Wait(Cause.BATCH_BUDGET, best.worker.name)

    def _preempt(self, request: Request, options: list[Option]) -> bool:
        books = self._books
        plans = [
            (eviction, option)
            for option in options
            if option.hungry
            and (
                eviction := victims.choose(
                    books, option.worker, request, option.need, self._kept[option.worker]
                )
            )
        ]
        if not plans:
            return False
        eviction, option = min(
            plans, key=lambda plan: (plan[1].late, plan[0].harm(books.now_s), plan[1].cost_ms)
        )
        displaced = eviction.for_blocks + eviction.for_slot
        if not books.can_evict(displaced):
            return False
        books.claim(request, option.worker, option.need)
        if displaced:
            names = tuple(attempt.request.as_other() for attempt in displaced)
            request.wait = Wait(Cause.CLAIMED, option.worker.name)
            request.record(books.now_s, Displaced(names, eviction.short_blocks))
        else:
            books.note_wait(request, Wait(Cause.CLAIMED, option.worker.name))
        for attempt in eviction.for_blocks:
            preempt(books, attempt, request, eviction.short_blocks)
        for attempt in eviction.for_slot:
            preempt(books, attempt, request, 0)
        return True

    def _keep(self, option: Option) -> None:
        kept = self._kept[option.worker]
        kept.blocks += option.need.blocks
        kept.slots += 1

    def _close(self, request: Request, options: list[Option]) -> None:
        """Its own worker is closed too, so that prefill stops when decode is full."""
        for option in options:
            self._keep(option)
        home = [request.attempt.worker] if request.attempt else []
        for worker in (*home, *(option.worker for option in options)):
            kept = self._kept[worker]
            if kept.closed_from == inf or request.urgency < kept.closed_from:
                kept.closed_from, kept.behind = request.urgency, request


def _could_be_freed(books: Books, worker: Worker, request: Request) -> bool:
    """A quick test that spares a full worker the search for victims."""
    idle = not worker.runners
    return idle or bool(worker.stopping) or admission.has_victims(books, worker, request)
