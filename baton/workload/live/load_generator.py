"""Plays a trace against a live cluster."""

import asyncio
import time
from array import array
from collections.abc import Callable
from hashlib import sha256

from grpc import StatusCode

from baton.client import BatonError
from baton.net.protocol import is_name
from baton.v1.scheduler_pb2 import GetClusterResponse, ModelState
from baton.workload.live.client import CountingClient
from baton.workload.live.prompts import Prompts, Transcript
from baton.workload.rows import RequestRecord, Run, TraceRow
from baton.workload.script import Progress, Script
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
    """Sends each request of a script when it is due.

    With `concurrency`, a request also waits for a free slot, and arrives when it gets one. A turn
    that follows another arrives when it is sent. Any other request arrives when it is due, so a
    sender that lags cannot flatter the cluster.
    """

    def __init__(
        self,
        client: CountingClient,
        model: ModelState,
        script: Script,
        *,
        seed: int,
        concurrency: int | None = None,
        timeout_s: float | None = None,
    ) -> None:
        self._gaps_ms = array("f")
        records = [RequestRecord(place, row.arrival_s) for place, row in enumerate(script.rows)]
        self.run = Run(records, self._gaps_ms)
        self.worst_lag_s = 0.0
        self._client, self._model, self._script = client, model, script
        self._prompts = Prompts(model.vocab_size or _LEAST_VOCAB_SIZE, seed)
        self._slots = asyncio.Semaphore(concurrency) if concurrency else None
        self._timeout_s = timeout_s
        self._began_s = time.perf_counter()
        self._ended = 0

    def now_s(self) -> float:
        return time.perf_counter() - self._began_s

    async def send_all(self, progress: Progress = lambda ended, now_s: None) -> Run:
        """Every record has an outcome afterwards, even if this is cancelled."""
        why = "the run was interrupted"
        self._began_s = time.perf_counter()
        try:
            async with asyncio.TaskGroup() as tasks:
                for record in sorted(self.run.records, key=lambda record: record.arrival_s):
                    await self._wait_for_turn(record)
                    self.worst_lag_s = max(self.worst_lag_s, self.now_s() - record.arrival_s)
                    tasks.create_task(self._send_turns(record, progress))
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

    async def _send_turns(self, record: RequestRecord, progress: Progress) -> None:
        """Sends all of one caller's turns. One that fails leaves the transcript as it was."""
        transcript = None
        while True:
            transcript = await self._send(record, transcript, progress) or transcript
            if (place := self._script.follow(record.index, self.now_s())) is None:
                return
            record = RequestRecord(place, self._script.rows[place].arrival_s)
            self.run.records.append(record)
            await self._wait_for_turn(record)
            record.arrival_s = self.now_s()

    async def _send(
        self, record: RequestRecord, before: Transcript | None, progress: Progress
    ) -> Transcript | None:
        row = self._script.rows[record.index]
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
                return await self._request(row, answer_tokens, record, before)
        except BatonError as error:
            record.outcome, record.detail = error.code.name.lower(), error.message
            if error.code in _FATAL:
                raise
        finally:
            record.finish_s = self.now_s()
            self._ended += 1
            progress(self._ended, record.finish_s)
            if self._slots:
                self._slots.release()
        return None

    async def _request(
        self, row: TraceRow, answer_tokens: int, record: RequestRecord, before: Transcript | None
    ) -> Transcript | None:
        prompt = self._prompts.make(record.index, row)
        if before:
            before.carry_into(prompt, row)
        answer = await self._client.count(
            prompt,
            self._token_timer(record),
            model=self._model.name,
            max_tokens=answer_tokens,
            ignore_eos=True,
            priority=row.priority or None,  # an API key may not allow 0, and then has a default
            tenant=row.tenant,
            ttft_slo_ms=row.ttft_slo_ms,
            tpot_slo_ms=row.tpot_slo_ms,
            session_id=_as_name(row.session_id),
            ends_session=row.ends_session and bool(row.session_id),
            timeout_s=self._timeout_s,
        )
        record.outcome = FINISHED
        record.cached_tokens = answer.usage.cached_tokens
        record.preemptions = answer.usage.preemptions
        return Transcript(row, array("i", prompt + answer.token_ids)) if row.session_id else None

    def _token_timer(self, record: RequestRecord) -> Callable[[int], None]:
        gaps_ms, last_s = self._gaps_ms, 0.0

        def on_progress(length: int) -> None:
            nonlocal last_s
            if length == record.output_tokens:
                return
            now_s = time.perf_counter()
            if not record.output_tokens:
                record.first_token_s = now_s - self._began_s
            elif now_s - self._began_s >= self._script.warm_up_s:
                gaps_ms.append((now_s - last_s) * 1000)
            record.output_tokens, last_s = length, now_s

        return on_progress


def _as_name(session_id: str) -> str:
    """A trace may have any text as an id, and a request may not."""
    return session_id if is_name(session_id) else sha256(session_id.encode()).hexdigest()
