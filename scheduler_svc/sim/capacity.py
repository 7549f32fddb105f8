"""Whether a cluster keeps up with a rate of arrivals, and could go on doing so.

Meeting the targets does not show that. A trace ends, and with loose targets the cluster can fall
ever further behind and still catch up in time afterwards.
"""

from collections.abc import Sequence
from typing import NamedTuple

from baton.costs import StepCosts, StepShape
from baton.workload.rows import Run, TraceRow
from baton.workload.summary import TOO_LARGE, arrival_rate
from scheduler_svc.sim.settings import ClusterSettings

# The queue that the last arrival leaves may take this share of the arrivals' time to clear.
_BACKLOG_SHARE = 0.1
_BACKLOG_SLACK_S = 1.0


class Work(NamedTuple):
    """The least GPU time that requests take, which is when every batch is full."""

    prefill_s: float
    decode_s: float
    mixed_s: float  # for both, when prompts and decodes share their steps


def least_work(
    rows: Sequence[TraceRow], cluster: ClusterSettings, costs: StepCosts, run: Run | None = None
) -> Work:
    """A run of the rows tells which tokens were cached, and where the answers ended."""
    prompts, decodes, context_tokens = StepShape(), 0, 0
    for place, row in enumerate(rows):
        cached, answer = 0, min(row.output_length, row.max_tokens or row.output_length)
        if run:
            if (record := run.records[place]).outcome == TOO_LARGE:
                continue
            cached, answer = record.cached_tokens, max(1, record.output_tokens)
        prompts = prompts.with_chunk(cached, row.input_length)
        decodes += answer - 1
        context_tokens += (answer - 1) * (row.input_length + answer // 2)

    def time_s(steps: float, decodes: int, context_tokens: int, prompts: StepShape) -> float:
        totals = (decodes, context_tokens, prompts.chunk_tokens, prompts.chunk_pairs)
        mean = StepShape._make(total / (steps or 1) for total in totals)
        return steps * costs.step_ms(mean) / 1e3

    prefill_steps = prompts.chunk_tokens / cluster.batch_tokens
    decode_steps = max(decodes / cluster.max_sequences, context_tokens / cluster.kv_tokens)
    return Work(
        time_s(prefill_steps, 0, 0, prompts),
        time_s(decode_steps, decodes, context_tokens, StepShape()),
        time_s(max(prefill_steps, decode_steps), decodes, context_tokens, prompts),
    )


def overload(
    rows: Sequence[TraceRow], run: Run, cluster: ClusterSettings, costs: StepCosts, lending: bool
) -> str:
    """Why the cluster could not keep the run's rate up, or "" if it could."""
    arrivals_s = [row.arrival_s for row in rows]
    if (rate := arrival_rate(arrivals_s)) is None:
        return ""
    span_s = len(rows) / rate
    work = least_work(rows, cluster, costs, run)
    if lending:
        busy_s = work.mixed_s / (cluster.prefill + cluster.decode)
    else:
        busy_s = max(work.prefill_s / cluster.prefill, work.decode_s / cluster.decode)
    if busy_s > span_s:
        return f"even in full batches it would finish only {len(rows) / busy_s:,.3g} a second"
    # Quotas, transfers and recomputation hold a cluster back too, and show as a queue.
    started_s = max(
        (record.first_token_s or 0) - _prefill_s(row, costs)
        for row, record in zip(rows, run.records, strict=True)
    )
    backlog_s = started_s - max(arrivals_s)
    if backlog_s > _BACKLOG_SHARE * span_s + _BACKLOG_SLACK_S:
        return f"requests were still queued {backlog_s:,.0f} s after the last one arrived"
    return ""


def _prefill_s(row: TraceRow, costs: StepCosts) -> float:
    return costs.step_ms(StepShape().with_chunk(0, row.input_length)) / 1e3
