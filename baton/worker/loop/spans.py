"""The spans of attempts whose requests are traced. Each is a child of `Place.traceparent`."""

import time
from dataclasses import dataclass

from baton.telemetry.tracing import Attributes, Span, TraceIds, Tracing
from baton.v1 import worker_pb2 as pb
from baton.worker.loop.step import Step
from baton.worker.sequence import Sequence


@dataclass(slots=True)
class _Decoding:
    """Decoding that no order has broken. A wait for a grant shows as less time in steps."""

    start_s: float
    end_s: float = 0.0
    tokens: int = 0
    in_steps_s: float = 0.0


@dataclass(slots=True)
class _TracedAttempt:
    sequence: Sequence
    parent: TraceIds
    start_s: float
    run: _Decoding | None = None


class AttemptSpans:
    """Its work grows with the traced attempts only."""

    def __init__(self, tracing: Tracing, worker: str) -> None:
        self._tracing = tracing
        self._worker = worker
        self._traced: dict[int, _TracedAttempt] = {}

    def start(self, sequence: Sequence) -> None:
        if traceparent := sequence.place.traceparent:
            ids = self._tracing.begin("worker.attempt", traceparent, sequence.place.tracestate)
            if ids.sampled:
                parent = ids._replace(span_id=ids.parent_id)
                self._traced[sequence.attempt] = _TracedAttempt(sequence, parent, time.monotonic())

    def stepped(self, step: Step) -> None:
        for attempt, traced in self._traced.items():
            if chunk := step.chunks.get(attempt):
                attributes = {
                    "baton.chunk.start": chunk.start,
                    "baton.tokens": chunk.end - chunk.start,
                    "baton.step.chunk_tokens": step.shape.chunk_tokens,
                    "baton.step.decodes": step.shape.decodes,
                }
                self._export(traced, "worker.chunk", step.started_s, step.ended_s, attributes)
            elif attempt in step.token_indexes and attempt not in step.dropped:
                run = traced.run = traced.run or _Decoding(step.started_s)
                run.end_s = step.ended_s
                run.tokens += 1
                run.in_steps_s += step.ended_s - step.started_s

    def stopped(self, attempt: int) -> None:
        """Ends its run of decoding, if it has one."""
        if (traced := self._traced.get(attempt)) and (run := traced.run):
            traced.run = None
            attributes = {"baton.tokens": run.tokens, "baton.in_steps_ms": run.in_steps_s * 1000}
            self._export(traced, "worker.decode", run.start_s, run.end_s, attributes)

    def copied(self, name: str, start_s: float, update: pb.Update) -> None:
        if traced := self._traced.get(update.attempt):
            attributes = {"baton.tokens": update.copied_tokens}
            self._export(traced, name, start_s, time.monotonic(), attributes, update.error)

    def end(self, attempt: int, kind: "pb.UpdateKind.ValueType", error: str) -> None:
        self.stopped(attempt)
        if traced := self._traced.pop(attempt, None):
            sequence = traced.sequence
            attributes: Attributes = {
                "baton.outcome": pb.UpdateKind.Name(kind).removeprefix("UPDATE_KIND_").lower(),
                "baton.sampled_tokens": len(sequence.token_ids) - len(sequence.place.token_ids),
            }
            now_s = time.monotonic()
            self._export(traced, "worker.attempt", traced.start_s, now_s, attributes, error)

    def _export(
        self,
        traced: _TracedAttempt,
        name: str,
        start_s: float,
        end_s: float,
        attributes: Attributes,
        error: str = "",
    ) -> None:
        whose = {"baton.worker": self._worker, "baton.attempt": f"{traced.sequence.attempt:016x}"}
        ids = traced.parent.child()
        span = Span(name, ids, start_s, end_s, {**whose, **attributes}, error=error or None)
        self._tracing.export(lambda: [span])
