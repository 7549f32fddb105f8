"""A line in the log for each request that fails, and at debug level for each that ends."""

import logging

from grpc import StatusCode

from scheduler_svc.server.observability.limits import MAX_FAILURE_LINES_PER_S
from scheduler_svc.server.observability.snapshot import RequestSnapshot

log = logging.getLogger(__name__)

# The client asked for these, or resumes after them.
_NO_FAILURES = (StatusCode.OK, StatusCode.CANCELLED, StatusCode.UNAVAILABLE)


class RequestLogger:
    def __init__(self) -> None:
        self._failures = 0  # since the last tick

    def write(self, snapshot: RequestSnapshot) -> None:
        assert snapshot.status is not None
        code = snapshot.status.code
        if code not in _NO_FAILURES:
            self._failures += 1
            if self._failures <= MAX_FAILURE_LINES_PER_S:
                level = logging.WARNING if code is StatusCode.INTERNAL else logging.INFO
                log.log(level, "request failed: %s", snapshot.error, extra=_fields(snapshot))
                return
        if log.isEnabledFor(logging.DEBUG):
            log.debug("request ended", extra=_fields(snapshot))

    def tick(self) -> None:
        """Call it once a second."""
        if (unsaid := self._failures - MAX_FAILURE_LINES_PER_S) > 0:
            log.info("%d more requests failed in the last second", unsaid)
        self._failures = 0


def _fields(snapshot: RequestSnapshot) -> dict[str, object]:
    fields = {
        "request_id": snapshot.request_id,
        "trace_id": snapshot.ids.trace_hex,
        "span_id": f"{snapshot.ids.span_id:016x}",
        "status": snapshot.state,
        "model": snapshot.model or None,
        "tenant": snapshot.tenant or None,
        "priority": snapshot.priority,
        "duration_ms": round(snapshot.duration_ms, 1),
        "ttft_ms": snapshot.ttft_ms and round(snapshot.ttft_ms, 1),
        "output_tokens": snapshot.output_tokens,
    }
    return {name: value for name, value in fields.items() if value is not None}
