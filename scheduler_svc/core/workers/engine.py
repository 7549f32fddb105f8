"""A self-paced worker that may also have requests of its own, as vLLM has under the plug-in.

Such a request stays on its engine. The scheduler only says when it may run and when it must stop.
"""

from collections.abc import Iterable

from scheduler_svc.core.messages import OwnEvent
from scheduler_svc.core.placement.bind import bind
from scheduler_svc.core.state.entities import Attempt, Request
from scheduler_svc.core.state.plan import Evict, Run
from scheduler_svc.core.state.reasons import Note
from scheduler_svc.core.state.request import Outcome
from scheduler_svc.core.workers.server import ServerWorker


class EngineWorker(ServerWorker):
    _adopting: Request | None = None  # it is running already, and needs no order

    def start(self, attempt: Attempt) -> None:
        if not attempt.request.owner:
            super().start(attempt)
        elif attempt.request is not self._adopting:
            self._state.next.order(self, Run(attempt.request))

    def _order_release(self, attempt: Attempt) -> None:
        if attempt.request.owner:
            self._state.next.order_stop(attempt, Evict(attempt.request))
        else:
            super()._order_release(attempt)

    def read_counts(self, counts: Iterable[tuple[Request, int]]) -> None:
        for request, output_tokens in counts:
            if request in self.own:
                self._count(request, output_tokens)
        if not self.grants.out_of_blocks:
            self.growth.went_well()

    def read_event(self, request: Request, event: OwnEvent) -> None:
        state = self._state
        # It may have been admitted again before the engine confirmed its last eviction.
        attempts = [a for a in self.stopping if a.request is request and not a.current]
        attempts += [request.attempt] if request.attempt else []
        if event is OwnEvent.STARTED:
            if not attempts:  # otherwise the orders on their way will settle it
                request.record(state.now_s, Note(f"{self.name} started it unasked"))
                self._adopting = request
                bind(state, request, self, decodes=True)
                self._adopting = None
        elif event is not OwnEvent.STOPPED:
            for attempt in attempts:
                self.close(attempt)
            state.end(
                request, Outcome.FINISHED if event is OwnEvent.FINISHED else Outcome.CANCELLED
            )
        elif attempts:
            state.lose(attempts[0])
