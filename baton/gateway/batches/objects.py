"""A batch as the API shows it."""

from typing import Any

from baton.gateway.batches.records import Batch, Status

_ENDS = (Status.COMPLETED, Status.FAILED, Status.EXPIRED, Status.CANCELLED)


def batch_object(batch: Batch) -> dict[str, Any]:
    has_ended = batch.status in _ENDS
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": batch.model or None,
        "priority": batch.priority,
        "status": batch.status,
        "errors": {"object": "list", "data": batch.errors} if batch.errors else None,
        "input_file_id": batch.input_file_id,
        "output_file_id": batch.output_file_id if has_ended else None,
        "error_file_id": batch.error_file_id if has_ended else None,
        "completion_window": batch.completion_window,
        **{name: time_s and int(time_s) for name, time_s in _times_s(batch).items()},
        "request_counts": {
            "total": batch.total,
            "completed": batch.completed,
            "failed": batch.failed,
        },
        "usage": {
            "input_tokens": batch.input_tokens,
            "input_tokens_details": {"cached_tokens": batch.cached_tokens},
            "output_tokens": batch.output_tokens,
            "output_tokens_details": {"reasoning_tokens": batch.reasoning_tokens},
            "total_tokens": batch.input_tokens + batch.output_tokens,
        },
        "metadata": batch.labels,
    }


def _times_s(batch: Batch) -> dict[str, float | None]:
    is_cancelled = batch.outcome == Status.CANCELLED
    return {
        "created_at": batch.created_s,
        "expires_at": batch.expires_s,
        "in_progress_at": batch.in_progress_s,
        "finalizing_at": None if is_cancelled else batch.stopped_s,
        "cancelling_at": batch.stopped_s if is_cancelled else None,
        **{f"{end}_at": batch.ended_s if batch.status == end else None for end in _ENDS},
    }
