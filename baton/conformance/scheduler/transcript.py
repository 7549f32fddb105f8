"""The last messages of a stream, to show beside a failure."""

from google.protobuf import text_format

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
            place.kv_secret, place.request_id = b"", ""
    text = text_format.MessageToString(brief, as_one_line=True, use_short_repeated_primitives=True)
    return f"{sender}: {text[:_LINE_CHARS]}{'...' * (len(text) > _LINE_CHARS)}"
