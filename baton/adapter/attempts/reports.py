"""Batches the tokens and updates of all attempts into few reports."""

import asyncio
import math
import time

from baton.v1 import common_pb2
from baton.v1 import worker_pb2 as pb
from baton.worker.connection import Send

# Even what is urgent waits until this long after the last report, since one step of the server
# arrives on many sockets.
_URGENT_INTERVAL_S = 0.005
_REPORT_BYTES = 2**20


class ReportBatcher:
    """First output and updates are urgent. After a quiet spell, anything goes out at once."""

    def __init__(self, send: Send, interval_s: float) -> None:
        self._send = send
        self._interval_s = interval_s
        self._report = pb.Report()
        self._bytes = 0
        self._sent_s = 0.0
        self._due_s = math.inf
        self._timer: asyncio.TimerHandle | None = None

    def token(
        self, attempt: int, token_id: int, logprobs: common_pb2.Logprobs | None, first: bool
    ) -> None:
        self._report.attempts.append(attempt)
        self._report.token_ids.append(token_id)
        if logprobs is not None:
            self._report.logprobs.append(logprobs)
        self._added(0, urgent=first)

    def relay(
        self, attempt: int, reply: common_pb2.Reply, output_tokens: int, prompt_tokens: int
    ) -> None:
        data = reply.data
        # An answer can be resumed after any piece that has tokens, so such a one is not cut.
        size = max(len(data), 1) if reply.token_ids else _REPORT_BYTES
        for start in range(0, len(data) or 1, size):
            piece = self._report.relayed.add(
                attempt=attempt, output_tokens=output_tokens, prompt_tokens=prompt_tokens
            ).reply
            if not start:
                piece.status, piece.content_type = reply.status, reply.content_type
            piece.data = data[start : start + size]
            piece.token_ids.extend(reply.token_ids)
            self._added(min(len(data) - start, size), urgent=bool(reply.status))

    def cached(self, attempt: int, tokens: int) -> None:
        self._report.cached_tokens[attempt] = tokens
        self._added(0, urgent=False)

    def cache(self, news: pb.CacheNews) -> None:
        if self._report.HasField("cache"):  # merged, their removals would all come first
            self.flush()
        self._report.cache.CopyFrom(news)
        self._added(news.ByteSize(), urgent=False)

    def limit_sequences(self, max_sequences: int) -> None:
        self._report.max_sequences = max_sequences
        self._added(0, urgent=True)

    def update(self, update: pb.Update) -> None:
        self._report.updates.append(update)
        self._added(len(update.ticket), urgent=True)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            report, self._report = self._report, pb.Report()
            self._timer, self._bytes = None, 0
            self._sent_s, self._due_s = time.monotonic(), math.inf
            self._send(report)

    def close(self) -> None:
        self._send = lambda report: None

    def _added(self, size: int, urgent: bool) -> None:
        interval_s = min(self._interval_s, _URGENT_INTERVAL_S) if urgent else self._interval_s
        if (due_s := self._sent_s + interval_s) < self._due_s:
            if self._timer:
                self._timer.cancel()
            self._due_s, delay_s = due_s, max(0, due_s - time.monotonic())
            self._timer = asyncio.get_running_loop().call_later(delay_s, self.flush)
        self._bytes += size
        if self._bytes >= _REPORT_BYTES:
            self.flush()
