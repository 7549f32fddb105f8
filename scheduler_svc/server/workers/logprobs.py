"""Log-probabilities go from a report to their requests beside the core, which never sees them."""

from collections.abc import Sequence

from baton.v1.common_pb2 import Logprobs
from scheduler_svc.core.messages import Report
from scheduler_svc.core.state.entities import Attempt, Worker
from scheduler_svc.server import checks
from scheduler_svc.server.errors import invalid
from scheduler_svc.server.requests.request import ServerRequest
from scheduler_svc.server.requests.vocabulary import Vocabulary


def store(
    entries: Sequence[Logprobs], report: Report, worker: Worker, vocabulary: Vocabulary
) -> None:
    """Call it before the core takes the report's tokens. Raises Refusal."""
    parts = [*((run.attempts, run.steps) for run in report.runs), (report.attempts, 1)]
    asking = [
        attempt
        for attempt_ids, tokens_each in parts
        for attempt in map(worker.attempts.get, attempt_ids)
        if attempt and attempt in worker.with_logprobs
        for _ in range(tokens_each)
    ]
    if len(asking) != len(entries):
        counts = f"{len(entries)} logprobs, and {len(asking)} of its tokens ask for them"
        raise invalid(f"report has {counts}")
    codec = vocabulary.codec
    positions: dict[Attempt, int] = {}
    for attempt, entry in zip(asking, entries, strict=True):
        request: ServerRequest | None = attempt.request.payload
        if request is None or not attempt.current:
            continue
        checks.count("report.logprobs.top", len(entry.top), request.params.logprobs or 0, "tokens")
        for candidate in (entry.chosen, *entry.top):
            checks.number("report.logprobs.token_id", candidate.token_id, 0, vocabulary.size - 1)
            candidate.piece = codec.piece(candidate.token_id) if codec else b""
        position = positions.get(attempt, len(attempt.request.output))
        positions[attempt] = position + 1
        if request.logprobs is None:
            request.logprobs = {}
        request.logprobs[position] = entry.SerializeToString()  # which lets go of the whole report
