"""What a call keeps for a client that does not read."""

from scheduler_svc.server.limits import MAX_OPEN_REQUESTS
from scheduler_svc.server.rpc.responses import ResponseStream
from scheduler_svc.server.usage.meter import Meter


async def test_waiting_requests_do_not_make_room_for_a_message_that_is_too_large_to_send():
    stream = ResponseStream("GenerateMany", Meter())
    stream.requests = dict.fromkeys(range(MAX_OPEN_REQUESTS))
    while (outbox := stream.open_outbox(16)) and outbox.entries < 2**18:
        outbox.texts += [(2**40, [100_000] * 16, "a word" * 16)] * 4096
        outbox.entries += 4096
    assert (await stream.next_message()).ByteSize() < 2**24
