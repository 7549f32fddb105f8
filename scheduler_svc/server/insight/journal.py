"""A line in the log for each request that fails, and at debug level for each that ends."""

import logging

from grpc import StatusCode

from scheduler_svc.server.insight.limits import MAX_FAILURE_LINES_PER_S
from scheduler_svc.server.insight.story import Story

log = logging.getLogger(__name__)

# The client asked for these, or resumes after them.
_NO_FAILURES = (StatusCode.OK, StatusCode.CANCELLED, StatusCode.UNAVAILABLE)


class Journal:
    def __init__(self) -> None:
        self._failures = 0  # since the last tick

    def write(self, story: Story) -> None:
        assert story.ending is not None
        code = story.ending.code
        if code not in _NO_FAILURES:
            self._failures += 1
            if self._failures <= MAX_FAILURE_LINES_PER_S:
                level = logging.WARNING if code is StatusCode.INTERNAL else logging.INFO
                log.log(level, "request failed: %s", story.error, extra=_fields(story))
                return
        if log.isEnabledFor(logging.DEBUG):
            log.debug("request ended", extra=_fields(story))

    def tick(self) -> None:
        """Call it once a second."""
        if (unsaid := self._failures - MAX_FAILURE_LINES_PER_S) > 0:
            log.info("%d more requests failed in the last second", unsaid)
        self._failures = 0


def _fields(story: Story) -> dict[str, object]:
    fields = {
        "request_id": story.request_id,
        "trace_id": story.ids.trace_hex,
        "span_id": f"{story.ids.span_id:016x}",
        "status": story.state,
        "model": story.model or None,
        "tenant": story.tenant or None,
        "priority": story.priority,
        "duration_ms": round(story.duration_ms, 1),
        "ttft_ms": story.ttft_ms and round(story.ttft_ms, 1),
        "output_tokens": story.output_tokens,
    }
    return {name: value for name, value in fields.items() if value is not None}
