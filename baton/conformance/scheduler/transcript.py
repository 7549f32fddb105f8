"""The last messages of a stream, to show beside a failure."""

from contextlib import suppress

from google.protobuf import text_format
from google.protobuf.message import Message

from baton.conformance.results import Violation
from baton.conformance.state.runs import unpack
from baton.v1 import worker_pb2 as pb

_LINE_CHARS = 400


def transcript_line(message: pb.AttachRequest | pb.AttachResponse) -> str:
    brief = type(message).FromString(message.SerializeToString())
    if isinstance(brief, pb.AttachRequest):
        sender = "worker"
        if brief.HasField("report"):
            brief.report.ClearField("step")
    else:
        sender = "scheduler"
        for place in (order.place for order in brief.orders.orders if order.HasField("place")):
            del place.token_ids[:]
            place.packed_token_ids, place.kv_secret, place.request_id = b"", b"", ""
        for order in brief.orders.orders:
            if order.HasField("copy_blocks"):
                order.copy_blocks.source_secret = b""
            elif order.HasField("share_blocks"):
                order.share_blocks.secret = b""
    text = text_format.MessageToString(
        brief, as_one_line=True, use_short_repeated_primitives=True, message_formatter=_unpacked
    )
    return f"{sender}: {text[:_LINE_CHARS]}{'...' * (len(text) > _LINE_CHARS)}"


def _unpacked(message: Message, _indent: int, _one_line: bool) -> str | None:
    """A well-formed run is shown as numbers. None: as protobuf shows it."""
    if isinstance(message, pb.DecodeRun):
        with suppress(Violation):
            attempts, token_ids = unpack(message)
            return f"attempts: {attempts} steps: {message.steps} token_ids: {token_ids}"
    return None
