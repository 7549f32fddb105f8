"""Plays a trace against a live cluster."""

import asyncio
import time
from array import array
from collections.abc import Callable, Sequence

from grpc import StatusCode

from baton.client import BatonError
from baton.v1.scheduler_pb2 import GetClusterResponse, ModelState
from baton.workload.live.client import CountingClient
from baton.workload.live.prompts import Prompts
from baton.workload.rows import RequestRecord, Run, TraceRow
from baton.workload.summary import FINISHED, TOO_LARGE

# For a key that may not describe the cluster: every model has these ids, and none a longer context.
_LEAST_VOCAB_SIZE = 256
_MOST_CONTEXT_TOKENS = 2**24
_BURST = 16  # requests that are sent together before answers are read again
# After one of these, no later request would fare better.
_FATAL = (StatusCode.UNAVAILABLE, StatusCode.UNAUTHENTICATED)


def pick_model(cluster: GetClusterResponse, name: str | None) -> ModelState:
    """The named model, or the only one. Raises BatonError unless it is ready."""
    served = [model for model in cluster.models if model.workers]
    names = ", ".join(model.name for model in served)
    models = [model for model in served if not name or name in (model.name, *model.aliases)]
    if served and not models:
        raise BatonError(StatusCode.NOT_FOUND, f"no worker serves {name!r}; there is {names}")
    if len(models) > 1:
        raise BatonError(StatusCode.INVALID_ARGUMENT, f"give --model, as one of {names}")
    if not models or not models[0].ready:
        why = "the cluster is not ready; wait for its workers, which `baton status` lists"
        raise BatonError(StatusCode.FAILED_PRECONDITION, why)
    return models[0]


class LoadGenerator:
    """Sends each request at its time, whether or not earlier ones have ended.

    With `concurrency`, a request also waits for a free slot, and arrives when it gets one. Without
    it, a request arrives when it is due, so a sender that lags cannot flatter the cluster.
    """

    def __init__(
        self,
        client: CountingClient,
        model: ModelState,
        rows: Sequence[TraceRow],
        *,
        seed: int,
        concurrency: int | None = None,
        timeout_s: float | None = None,
    ) -> None:
        self._gaps_ms = array("f")
        records = [RequestRecord(index, row.arrival_s) for index, row in enumerate(rows)]
        self.run = Run(records, self._gaps_ms)
        self.worst_lag_s = 0.0
        self._client, self._model, self._rows = client, model, rows
        self._prompts = Prompts(model.vocab_size or _LEAST_VOCAB_SIZE, seed)
        self._slots = asyncio.Semaphore(concurrency) if concurrency else None
        self._timeout_s = timeout_s
        self._began_s = time.perf_counter()
        self._ended = 0

    def now_s(self) -> float:
        return time.perf_counter() - self._began_s

    async def send_all(self, progress: Callable[[int], None] = lambda _: None) -> Run:
        """Every record has an outcome afterwards, even if this is cancelled."""
        why = "the run was interrupted"
        self._began_s = time.perf_counter()
        try:
            async with asyncio.TaskGroup() as tasks:
                for record in sorted(self.run.records, key=lambda record: record.arrival_s):
                    await self._wait_for_turn(record)
                    tasks.create_task(self._send(record, progress))
        except* BatonError as errors:
            why = f"the run was given up after {errors.exceptions[0]}"
        finally:
            for record in self.run.records:
                if not record.outcome:
                    record.outcome, record.detail = "cancelled", why
        return self.run

    async def _wait_for_turn(self, record: RequestRecord) -> None:
        wait_s = record.arrival_s - self.now_s()
        if wait_s > 0 or record.index % _BURST == 0:
            await asyncio.sleep(max(0.0, wait_s))
        if self._slots:
            await self._slots.acquire()
            record.arrival_s = self.now_s()
        record.arrival_s = min(record.arrival_s, self.now_s())  # a timer may fire a little early
        self.worst_lag_s = max(self.worst_lag_s, self.now_s() - record.arrival_s)

    async def _send(self, record: RequestRecord, progress: Callable[[int], None]) -> None:
        row = self._rows[record.index]
        answer_tokens = min(row.output_length, row.max_tokens or row.output_length)
        context_tokens = self._model.context_tokens or _MOST_CONTEXT_TOKENS
        try:
            if row.input_length + answer_tokens > context_tokens:
                record.outcome = TOO_LARGE
                record.detail = (
                    f"the prompt ({row.input_length} tokens) plus the answer ({answer_tokens}) "
                    f"exceeds the model's context, which is {context_tokens} tokens"
                )
            else:
                await self._request(row, answer_tokens, record)
        except BatonError as error:
            record.outcome, record.detail = error.code.name.lower(), error.message
            if error.code in _FATAL:
                raise
        finally:
            record.finish_s = self.now_s()
            self._ended += 1
            progress(self._ended)
            if self._slots:
                self._slots.release()

    async def _request(self, row: TraceRow, answer_tokens: int, record: RequestRecord) -> None:
        answer = await self._client.count(
            self._prompts.make(record.index, row),
            self._token_timer(record),
            model=self._model.name,
            max_tokens=answer_tokens,
            ignore_eos=True,
            priority=row.priority or None,  # an API key may not allow 0, and then has a default
            tenant=row.tenant,
            ttft_slo_ms=row.ttft_slo_ms,
            tpot_slo_ms=row.tpot_slo_ms,
            timeout_s=self._timeout_s,
        )
        record.outcome = FINISHED
        record.cached_tokens = answer.usage.cached_tokens
        record.preemptions = answer.usage.preemptions

    def _token_timer(self, record: RequestRecord) -> Callable[[int], None]:
        gaps_ms, last_s = self._gaps_ms, 0.0

        def on_progress(length: int) -> None:
            nonlocal last_s
            if length == record.output_tokens:
                return
            now_s = time.perf_counter()
            if record.output_tokens:
                gaps_ms.append((now_s - last_s) * 1000)
            else:
                record.first_token_s = now_s - self._began_s
            record.output_tokens, last_s = length, now_s

        return on_progress
