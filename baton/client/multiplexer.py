"""Many requests on one GenerateMany call, with no I/O and no clock.

The async and the sync client each drive one: they open a call when `connect_in_s` says so, write
what `commands` returns, and pass on what they read.
"""

import heapq
import itertools
import math
import random
from array import array
from collections import OrderedDict
from collections.abc import Callable

from grpc import StatusCode

from baton.client.results import BatonError, Piece
from baton.client.state import RequestState, rate_limits_of
from baton.net.channels import MAX_MESSAGE_BYTES
from baton.net.protocol import STATUS_CODES
from baton.v1 import scheduler_pb2

# The scheduler's own error for a deadline says more, so it gets this long to arrive.
DEADLINE_GRACE_S = 0.5

_FIRST_BACKOFF_S = 0.05
_MAX_BACKOFF_S = 1.0
_BATCH_BYTES = 2**20
_GROUP_BATCH_BYTES = 2**24  # rate limits admit choices together only if one message has them
_MAX_START_BYTES = MAX_MESSAGE_BYTES - 16  # less the framing of a message that holds only it
_LATE_BYTES = 64  # more than the handle, a new priority and a resume's framing add to a start


class Multiplexer:
    def __init__(
        self,
        *,
        credit_tokens: int,
        connect_timeout_s: float,
        resume_timeout_s: float,
        wake: Callable[[], None],
    ) -> None:
        if not 0 <= credit_tokens < 2**32:
            raise ValueError(f"credit_tokens must be from 0 to 2**32 - 1, not {credit_tokens}")
        self.has_connected = False  # whether a scheduler has ever answered
        self.heard_at_s = -math.inf  # when the last message came
        self.closed = False
        self._credit_tokens = credit_tokens
        self._connect_timeout_s = connect_timeout_s
        self._resume_timeout_s = resume_timeout_s
        self._wake = wake  # tells the driver that there is something to send
        self._handles = itertools.count(1)
        self._unsent: OrderedDict[RequestState, None] = OrderedDict()
        self._delayed: dict[int, RequestState] = {}  # by the handle with which each failed
        self._due: list[tuple[float, int]] = []  # a heap of those handles, by when to send again
        self._sent: dict[int, RequestState] = {}
        self._credits: list[scheduler_pb2.Credit] = []
        self._cancels: list[int] = []
        self._finishes: list[scheduler_pb2.Finish] = []
        self._failed_calls = 0
        self._connect_at_s = 0.0

    # What readers do.

    def check_open(self) -> None:
        if self.closed:
            raise BatonError(StatusCode.CANCELLED, "the client is closed")

    def submit(self, state: RequestState) -> None:
        self.check_open()
        state.start.credit_tokens = self._credit_tokens
        self._unsent[state] = None
        self._wake()

    def withdraw(self, state: RequestState) -> None:
        """Lets go of a request without ending it, so that another multiplexer can take it."""
        self._unsent.pop(state, None)
        self._delayed.pop(state.handle, None)
        if self._sent.pop(state.handle, None):
            self._cancels.append(state.handle)
            self._wake()
        state.handle, state.stranded = 0, False

    def take(self, state: RequestState) -> Piece | None:
        """Returns what is unread. Credit goes back half a window at a time, to save messages."""
        piece = state.take()
        if piece is not None and self._credit_tokens:
            owed = state.credit_owed
            if 2 * owed >= self._credit_tokens and state.handle in self._sent:
                state.credit_owed = 0
                self._credits.append(scheduler_pb2.Credit(handle=state.handle, tokens=owed))
                self._wake()
        return piece

    def cancel(self, state: RequestState) -> None:
        self._abort(state, StatusCode.CANCELLED, "the request was cancelled by its client")

    def finish(self, state: RequestState, output_tokens: int) -> None:
        state.cut_short(output_tokens)
        if state.handle in self._sent:
            finish = scheduler_pb2.Finish(handle=state.handle, output_tokens=output_tokens)
            self._finishes.append(finish)
            self._wake()
        else:
            state.finish_alone()

    def expire(self, state: RequestState) -> None:
        message = "timeout_s passed with no word from the scheduler"
        self._abort(state, StatusCode.DEADLINE_EXCEEDED, message)

    def reprioritize(self, change: scheduler_pb2.SetPriorityRequest) -> None:
        """Notes a change that the scheduler has made, so that a resume does not undo it."""
        for state in self._open_requests():
            request = state.start.request
            if (request.request_id, request.tenant) == (change.request_id, change.tenant):
                request.priority = change.priority

    def close(self) -> None:
        self.closed = True
        for state in self._open_requests():
            self._abort(state, StatusCode.CANCELLED, "the client was closed")
        self._wake()

    def _open_requests(self) -> list[RequestState]:
        return [*self._sent.values(), *self._unsent, *self._delayed.values()]

    def _abort(self, state: RequestState, code: StatusCode, message: str) -> None:
        if state.outcome is None:
            self.withdraw(state)
            state.fail(BatonError(code, message))

    # What the driver does.

    def connect_in_s(self, now_s: float) -> float | None:
        """How long until a call should be opened. None: nothing needs one."""
        wait_s = 0.0 if self._unsent else self.retry_in_s(now_s)
        return None if wait_s is None else max(wait_s, self._connect_at_s - now_s)

    def retry_in_s(self, now_s: float) -> float | None:
        """How long until `commands` has something to say, unless a reader acts first."""
        return max(self._due[0][0] - now_s, 0.0) if self._due else None

    def commands(self, now_s: float) -> scheduler_pb2.GenerateManyRequest | None:
        # Cancels go first and alone: a start in the same message would be applied before them,
        # and find its request id still taken.
        if self._credits or self._cancels or self._finishes:
            commands = scheduler_pb2.GenerateManyRequest(
                credits=self._credits, cancels=self._cancels, finishes=self._finishes
            )
            self._credits, self._cancels, self._finishes = [], [], []
            return commands
        self._release_due(now_s)
        commands = scheduler_pb2.GenerateManyRequest()
        for start in self._next_starts(now_s):
            commands.starts.add().CopyFrom(start)  # one copy, where `append` makes three
        return commands if commands.starts else None

    def receive(self, response: scheduler_pb2.GenerateManyResponse, now_s: float) -> None:
        self.has_connected, self.heard_at_s = True, now_s
        self._failed_calls = 0
        find = self._sent.get  # misses a request that was cancelled while its output was on the way
        for accepted in response.accepted:
            if state := find(accepted.handle):
                state.accept(accepted, now_s)
        for began in response.began:
            if state := find(began.handle):
                state.weights = began.weights
        for run in response.runs:
            token_ids, count = array("i", run.token_ids).tolist(), run.tokens_each
            for end, handle in enumerate(run.handles, 1):
                if state := find(handle):
                    state.token_ids += token_ids[(end - 1) * count : end * count]
                    state.wake()
        token_ids, end = list(response.token_ids), 0
        outputs = zip(response.handles, response.token_counts, response.texts, strict=False)
        for handle, count, text in outputs:
            end += count
            if state := find(handle):
                state.token_ids += token_ids[end - count : end]
                state.texts.append(text)
                state.wake()
        for extra in response.extras:
            if state := find(extra.handle):
                state.add(extra)
        for ended in response.ended:
            if state := self._sent.pop(ended.handle, None):
                self._end(state, ended, now_s)

    def call_ended(self, error: BatonError, now_s: float) -> None:
        self._release_due(now_s)
        sent, unsent, self._sent, self._unsent = self._sent, self._unsent, {}, OrderedDict()
        self._credits, self._cancels, self._finishes = [], [], []
        self._failed_calls += 1
        self._connect_at_s = now_s + _backoff_s(self._failed_calls)
        for state in (*sent.values(), *unsent):
            if state.outcome is None and self._retry_or_fail(state, error, now_s):
                self._unsent[state] = None

    def _release_due(self, now_s: float) -> None:
        while self._due and self._due[0][0] <= now_s:
            if state := self._delayed.pop(heapq.heappop(self._due)[1], None):
                self._unsent[state] = None

    def _next_starts(self, now_s: float) -> list[scheduler_pb2.Start]:
        starts: list[scheduler_pb2.Start] = []
        batch_bytes = 0
        while self._unsent:
            state = next(iter(self._unsent))
            first_bytes = state.first_start_bytes()
            if starts and (total_bytes := batch_bytes + first_bytes) > _BATCH_BYTES:
                group = state.start.request.choice.group
                is_sibling = group and group == starts[-1].request.choice.group
                if not is_sibling or total_bytes > _GROUP_BATCH_BYTES:
                    break
            del self._unsent[state]
            if state.outcome is not None:
                continue
            start = state.next_start(next(self._handles), now_s)
            size = first_bytes + start.request.resume.ByteSize() + _LATE_BYTES
            if size > _MAX_START_BYTES and (size := start.ByteSize()) > _MAX_START_BYTES:
                # Sending it would end the call, and every other request with it.
                message = (
                    f"the request takes {size:,} bytes, and the limit is {_MAX_START_BYTES:,}; "
                    "send a shorter prompt"
                )
                state.fail(BatonError(StatusCode.RESOURCE_EXHAUSTED, message))
                continue
            self._sent[state.handle] = state
            starts.append(start)
            batch_bytes += size
        return starts

    def _end(self, state: RequestState, ended: scheduler_pb2.Ended, now_s: float) -> None:
        state.trace_id = ended.trace_id or state.trace_id
        code = STATUS_CODES.get(ended.code, StatusCode.UNKNOWN)
        if code is StatusCode.OK:
            state.finish(ended)
            return
        retry_after_s = ended.retry_after_ms / 1000 or None
        error = BatonError(code, ended.message, retry_after_s, rate_limits_of(ended))
        # After a restart every answer comes back at once, which may be more than the queue takes.
        queue_full = code is StatusCode.RESOURCE_EXHAUSTED and state.resuming
        if self._retry_or_fail(state, error, now_s, queue_full):
            wait_s = min(error.retry_after_s or 0, self._resume_timeout_s)
            # The backoff is random, so requests with the same hint do not return together.
            due_s = now_s + wait_s + _backoff_s(state.retries)
            self._delayed[state.handle] = state
            heapq.heappush(self._due, (due_s, state.handle))
            self._wake()

    def _retry_or_fail(
        self, state: RequestState, error: BatonError, now_s: float, queue_full: bool = False
    ) -> bool:
        """Whether to send the request again. If not, it fails, unless `on_error` moves it."""
        if state.finish_at is not None:
            state.finish_alone()
            return False
        timeout_s = self._resume_timeout_s if self.has_connected else self._connect_timeout_s
        is_transient = queue_full or error.code is StatusCode.UNAVAILABLE
        if is_transient and not state.resumable:
            message = (
                f"the reply to a passthrough was cut off, and cannot be resumed: {error.message}"
            )
            error = BatonError(StatusCode.ABORTED, message)
        elif is_transient and state.interrupt(now_s) < timeout_s:
            return True
        if not (state.on_error and state.on_error(error)):
            state.fail(
                BatonError(error.code, error.message, error.retry_after_s, error.rate_limits)
            )
        return False


def _backoff_s(failures: int) -> float:
    ceiling_s = min(_FIRST_BACKOFF_S * 2.0 ** min(failures - 1, 10), _MAX_BACKOFF_S)
    return random.uniform(ceiling_s / 2, ceiling_s)
