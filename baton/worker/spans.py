"""One span for each attempt whose request is being traced."""

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from baton.v1 import worker_pb2 as pb
from baton.worker.sequence import Sequence


class AttemptSpans:
    """Uses the process's tracer provider, and costs nothing for a request with no trace."""

    def __init__(self, worker: str) -> None:
        self._worker = worker
        self._tracer = trace.get_tracer("baton.worker")
        self._open: dict[int, trace.Span] = {}

    def start(self, sequence: Sequence) -> None:
        place = sequence.place
        if not place.traceparent:
            return
        parent = TraceContextTextMapPropagator().extract({"traceparent": place.traceparent})
        attributes = {"baton.worker": self._worker, "baton.attempt": f"{place.attempt:016x}"}
        span = self._tracer.start_span("worker.attempt", parent, attributes=attributes)
        self._open[place.attempt] = span

    def end(self, sequence: Sequence, kind: "pb.UpdateKind.ValueType", error: str) -> None:
        span = self._open.pop(sequence.attempt, None)
        if span is None:
            return
        sampled = len(sequence.token_ids) - len(sequence.place.token_ids)
        span.set_attribute("baton.sampled_tokens", sampled)
        outcome = pb.UpdateKind.Name(kind).removeprefix("UPDATE_KIND_").lower()
        span.set_attribute("baton.outcome", outcome)
        if error:
            span.set_status(trace.StatusCode.ERROR, error)
        span.end()
