"""Runs a Passthrough: the body goes to the server, and its reply comes back."""

from baton.adapter.attempts.attempt import Attempt
from baton.adapter.attempts.bodies import body_of, tag_field, usage_option
from baton.adapter.attempts.replies import ReplyReader, StreamReader
from baton.adapter.dialects import Dialect, kv_transfer
from baton.adapter.http.client import MAX_REPLY_BYTES, Response, encode
from baton.adapter.http.errors import AnswerFailed, RequestRejected, ServerError, from_status
from baton.adapter.settings import EngineSettings
from baton.v1 import common_pb2


async def relay(attempt: Attempt, dialect: Dialect, settings: EngineSettings) -> None:
    place = attempt.place
    body, changed = body_of(place, dialect)
    usage = usage_option(body, dialect)
    added = usage | ({kv_transfer.FIELD: attempt.kv_transfer} if attempt.kv_transfer else {})
    if attempt.tag:
        added |= tag_field(body, attempt.tag)
    streamed = bool(body.get("stream"))
    if not streamed:
        attempt.pulled()  # nothing will show it until the answer is complete
    data = encode(body | added) if changed or added else place.passthrough.body
    async with (
        attempt.silence.limit(settings.silence_timeout_s if streamed else settings.reply_timeout_s),
        dialect.server.open(place.passthrough.path, data, None, attempt.trace_context) as response,
    ):
        if response.status == 200 and response.is_stream:
            reader = StreamReader(place.hide_cached_tokens, hide_usage=bool(usage))
            await _relay_stream(attempt, response, reader)
        else:
            _relay_whole(attempt, await response.whole())


def _relay_whole(attempt: Attempt, reply: common_pb2.Reply) -> None:
    if reply.status != 200:
        raise from_status(reply.status, reply.data, reply)
    reader = ReplyReader(attempt.place.hide_cached_tokens)
    reply.data = reader.read_whole(reply.data)
    if reader.error and not isinstance(reader.error, RequestRejected):
        raise reader.error
    _send(attempt, reply, reader)


async def _relay_stream(attempt: Attempt, response: Response, reader: StreamReader) -> None:
    """Holds back all that comes before real output, since until then it can start again."""
    held, is_open = bytearray(), True
    while is_open:
        is_open = bool(data := await response.read())
        attempt.silence.restart()
        held += reader.feed(data) if is_open else reader.flush()
        error = reader.error
        began = attempt.has_output or reader.has_output
        if error and not began and not isinstance(error, RequestRejected):
            raise error
        if attempt.has_output:
            if held or not is_open:  # the last counts may have come with no bytes to pass on
                _send(attempt, common_pb2.Reply(data=bytes(held)), reader)
            held.clear()
        elif began or error or len(held) > MAX_REPLY_BYTES // 2:
            _send(attempt, response.reply(bytes(held)), reader)
            held.clear()
        if error and reader.has_output:
            raise AnswerFailed(f"{error}, after the answer had begun")
    if not attempt.has_output:
        raise ServerError("the server's stream ended before it had any output")
    if not (reader.is_complete or reader.error):
        raise ServerError("the server's stream ended before the answer did")


def _send(attempt: Attempt, reply: common_pb2.Reply, reader: ReplyReader) -> None:
    attempt.cached(reader.cached_tokens)
    attempt.relay(reply, reader.output_tokens, reader.prompt_tokens)
