"""One span for each attempt whose request is being traced."""

import time

from baton.tracing import Attributes, Span, TraceIds, Tracing
from baton.v1 import worker_pb2 as pb
from baton.worker.sequence import Sequence

_NAME = "worker.attempt"


class AttemptSpans:
    def __init__(self, tracing: Tracing, worker: str) -> None:
        self._tracing = tracing
        self._worker = worker
        self._open: dict[int, tuple[TraceIds, float]] = {}

    def start(self, sequence: Sequence) -> None:
        if traceparent := sequence.place.traceparent:
            ids = self._tracing.begin(_NAME, traceparent)
            if ids.sampled:
                self._open[sequence.attempt] = (ids, time.monotonic())

    def end(self, sequence: Sequence, kind: "pb.UpdateKind.ValueType", error: str) -> None:
        if sequence.attempt not in self._open:
            return
        ids, start_s = self._open.pop(sequence.attempt)
        attributes: Attributes = {
            "baton.worker": self._worker,
            "baton.attempt": f"{sequence.attempt:016x}",
            "baton.outcome": pb.UpdateKind.Name(kind).removeprefix("UPDATE_KIND_").lower(),
            "baton.sampled_tokens": len(sequence.token_ids) - len(sequence.place.token_ids),
        }
        span = Span(_NAME, ids, start_s, time.monotonic(), attributes, error=error or None)
        self._tracing.export(lambda: [span])
