"""One request and what has arrived of its answer, across any number of schedulers."""

import math
from collections.abc import Callable
from copy import copy
from dataclasses import asdict

from baton.client.results import (
    Answer,
    BatonError,
    Candidate,
    Logprobs,
    ParsedPiece,
    Piece,
    Reply,
    ToolCall,
    Usage,
)
from baton.v1 import common_pb2, scheduler_pb2


class RequestState:
    def __init__(self, start: scheduler_pb2.Start, now_s: float, wake: Callable[[], None]) -> None:
        self.start = start
        self.wake = wake  # tells the reader that something has arrived
        self.deadline_s = now_s + start.timeout_ms / 1000 if start.timeout_ms else math.inf
        self.handle = 0  # of the latest Start on its present multiplexer, or 0
        self.was_sent = False
        self.accepted = False
        self.stranded = False  # it waits to be sent again, or to be accepted again
        self.on_error: Callable[[BatonError], bool] | None = None  # see AsyncStream.on_error
        self.trace_id = ""
        self.rate_limits: scheduler_pb2.RateLimits | None = None
        self.weights = ""
        self.token_ids: list[int] = []
        self.texts: list[str] = []
        self.logprobs: list[Logprobs] = []
        self.reasonings: list[str] = []
        self.tool_calls: list[ToolCall] = []
        self.replies: list[common_pb2.Reply] = []
        self.outcome: Answer | BatonError | None = None
        self.finish_at: int | None = None  # the length at which its reader has ended it
        self.credit_owed = 0
        self.retries = 0
        self._start_bytes = 0
        self._tokens_read = 0
        self._texts_read = 0
        self._reasonings_read = 0
        self._calls_read = 0
        self._replies_read = 0
        self._tokens_at_loss = 0
        self._lost_at_s: float | None = None
        self._outage_s = 0.0

    @property
    def resuming(self) -> bool:
        """Whether a scheduler has accepted it, and it has had to be sent again."""
        return self.accepted and self.start.request.HasField("resume")

    @property
    def resumable(self) -> bool:
        """Another scheduler could go on from what has arrived."""
        return not self.replies or self.start.request.passthrough.resumable

    def first_start_bytes(self) -> int:
        """Measured once, since protobuf serializes a message to find its size."""
        self._start_bytes = self._start_bytes or self.start.ByteSize()
        return self._start_bytes

    def next_start(self, handle: int, now_s: float) -> scheduler_pb2.Start:
        """The message that begins the request or, if one went before, resumes it."""
        if self.was_sent:
            # Even with nothing received: the scheduler may still hold the id for the lost call.
            self.start.request.resume.CopyFrom(
                scheduler_pb2.Resume(
                    token_ids=self.token_ids,
                    text_bytes=len("".join(self.texts).encode()),
                    weights=self.weights,
                    reasoning_bytes=len("".join(self.reasonings).encode()),
                    tool_calls=len(self.tool_calls),
                )
            )
        if self.start.timeout_ms:
            self.start.timeout_ms = max(self.deadline_s - now_s, 1e-6) * 1000
        self.handle = self.start.handle = handle
        self.was_sent = True
        # Tokens that are still unread came out of an earlier handle's credit.
        if self.replies:
            self.credit_owed = self._replies_read - len(self.replies)
        else:
            self.credit_owed = self._tokens_read - len(self.token_ids)
        return self.start

    def accept(self, accepted: scheduler_pb2.Accepted, now_s: float) -> None:
        self.accepted, self.stranded = True, False
        self.trace_id, self.rate_limits = accepted.trace_id, rate_limits_of(accepted)
        if self._lost_at_s is not None:
            self._outage_s += now_s - self._lost_at_s
            self._lost_at_s = None
        self.wake()

    def add(self, extra: scheduler_pb2.Extra) -> None:
        self.logprobs += (
            Logprobs(_candidate(each.chosen), [*map(_candidate, each.top)])
            for each in extra.logprobs
        )
        if extra.reasoning:
            self.reasonings.append(extra.reasoning)
        self.tool_calls += (ToolCall(c.id, c.name, c.arguments_json) for c in extra.tool_calls)
        if extra.HasField("reply"):
            self.replies.append(extra.reply)
            self.token_ids += extra.reply.token_ids
            self.wake()

    def interrupt(self, now_s: float) -> float:
        """Returns how long, since its last new token, no scheduler has held the request."""
        if len(self.token_ids) > self._tokens_at_loss:
            self._tokens_at_loss = len(self.token_ids)
            self._outage_s = 0.0
            self.retries = 0
        self.retries += 1
        self.stranded = True
        if self._lost_at_s is None:
            self._lost_at_s = now_s
        return self._outage_s + now_s - self._lost_at_s

    def take(self) -> Piece | None:
        """Returns what is unread, and counts the credit that it took."""
        if self._replies_read < len(self.replies):
            reply = self._reply_from(self._replies_read)
            self.credit_owed += len(self.replies) - self._replies_read
            self._replies_read, self._tokens_read = len(self.replies), len(self.token_ids)
            return Piece([], "", (), reply)
        all_read = self._tokens_read == len(self.token_ids) and self._texts_read == len(self.texts)
        if all_read or self.finish_at is not None:
            return None
        piece = Piece(
            self.token_ids[self._tokens_read :],
            "".join(self.texts[self._texts_read :]),
            self.logprobs[self._tokens_read :] or (),
        )
        self.credit_owed += len(piece.token_ids)
        self._tokens_read, self._texts_read = len(self.token_ids), len(self.texts)
        return self._with_parts(piece) if self.reasonings or self.tool_calls else piece

    def _with_parts(self, piece: Piece) -> Piece:
        """They come in the same message as the tokens and text that they go with."""
        parsed = ParsedPiece(*piece)
        parsed.reasoning = "".join(self.reasonings[self._reasonings_read :])
        parsed.tool_calls = self.tool_calls[self._calls_read :]
        self._reasonings_read, self._calls_read = len(self.reasonings), len(self.tool_calls)
        return parsed

    def cut_short(self, output_tokens: int) -> None:
        if not self.start.request.HasField("front_end"):
            raise ValueError("only a request with front_end can be finished; cancel any other")
        if not 0 <= output_tokens <= len(self.token_ids):
            received = len(self.token_ids)
            raise ValueError(f"output_tokens must be from 0 to {received}, not {output_tokens}")
        self.finish_at = output_tokens

    def finish_alone(self) -> None:
        """Completes an answer that was cut short, when no scheduler has more to say of it."""
        usage = scheduler_pb2.Usage(prompt_tokens=len(self.start.request.packed_prompt) // 4)
        if isinstance(self.outcome, Answer):
            usage = scheduler_pb2.Usage(**asdict(self.outcome.usage))
        self.finish(scheduler_pb2.Ended(usage=usage))

    def finish(self, ended: scheduler_pb2.Ended) -> None:
        usage = ended.usage
        if self.finish_at is not None:  # the scheduler may have ended it before it heard
            del self.token_ids[self.finish_at :], self.logprobs[self.finish_at :]
            usage.output_tokens = self.finish_at
            ended.finish_reason = scheduler_pb2.FINISH_REASON_STOP
        self.outcome = Answer(
            request_id=self.start.request.request_id,
            trace_id=self.trace_id,
            seed=self.start.request.sampling.seed,
            token_ids=self.token_ids,
            text="".join(self.texts),
            finish_reason=(
                "length" if ended.finish_reason == scheduler_pb2.FINISH_REASON_LENGTH else "stop"
            ),
            usage=Usage(
                usage.prompt_tokens, usage.output_tokens, usage.cached_tokens, usage.preemptions
            ),
            logprobs=self.logprobs or (),
            reply=self._reply_from(0) if self.replies else None,
            reasoning="".join(self.reasonings),
            tool_calls=self.tool_calls or (),
        )
        self.wake()

    def fail(self, error: BatonError) -> None:
        self.outcome = error
        self.wake()

    def result(self) -> Answer:
        assert self.outcome is not None
        if isinstance(self.outcome, BatonError):
            raise self.outcome
        return self.outcome

    def _reply_from(self, index: int) -> Reply:
        data = b"".join(reply.data for reply in self.replies[index:])
        return Reply(self.replies[0].status, self.replies[0].content_type, data)


def rate_limits_of(
    message: scheduler_pb2.Accepted | scheduler_pb2.Ended,
) -> scheduler_pb2.RateLimits | None:
    """A copy, so that the whole response is not kept for it."""
    return copy(message.rate_limits) if message.HasField("rate_limits") else None


def _candidate(message: common_pb2.Candidate) -> Candidate:
    return Candidate(message.token_id, message.logprob, message.piece)
