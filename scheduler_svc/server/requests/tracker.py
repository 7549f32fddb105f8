"""What the server tells whoever keeps traces, metrics and snapshots of its requests."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from baton.telemetry.tracing import TraceIds
from scheduler_svc.core.messages import Plan
from scheduler_svc.server.errors import Status
from scheduler_svc.server.requests.request import ServerRequest

if TYPE_CHECKING:
    from scheduler_svc.server.requests.model import Model


class Observer(Protocol):
    """Called on the loop that relays tokens, so each method must be quick."""

    def begin(self, traceparent: str, tracestate: str) -> TraceIds:
        """A request arrives."""

    def ended(self, request: ServerRequest, status: Status, last_wait: str) -> None:
        """Once for every request, refused ones too. `last_wait` says why it waited, if it did."""

    def planned(self, model: Model, plan: Plan) -> None:
        """Before the plan is carried out."""
