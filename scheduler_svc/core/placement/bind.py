"""Bind: starts or resumes a request on a worker that has room for it."""

from scheduler_svc.core.messages import UpdateKind
from scheduler_svc.core.state.entities import Request, Worker
from scheduler_svc.core.state.lifecycle import State
from scheduler_svc.core.state.scheduler_state import SchedulerState
from scheduler_svc.core.tiers import saves


def bind(state: SchedulerState, request: Request, worker: Worker, decodes: bool) -> None:
    before = request.attempt
    attempt = state.attach(request, worker, decodes)
    if attempt is not before:
        worker.start(attempt)
        status = State.TRANSFERRING if before else State.PREFILLING
    elif request.state is State.SWAPPED:
        worker.order(attempt, UpdateKind.SWAPPED_IN)
        status = State.RESTORING
    else:
        status = State.DECODING if attempt.prefilled else State.PREFILLING
    worker.occupy(attempt, decodes)
    saves.save_ahead(state, worker)
    state.next.note_ran(attempt)
    if decodes:
        worker.grant([attempt], [worker.next_grant(request)])
    state.set_state(request, status)
    if before is None and not worker.stepped:  # there will be no chunks to count
        state.overdue.charge_prefill(request, worker.timing.prefill_ms(0, request.length) / 1e3)
