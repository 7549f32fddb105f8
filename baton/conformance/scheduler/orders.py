"""Short ways to write orders."""

from array import array
from collections.abc import Sequence

from baton.conformance.scheduler.kv_source import Offer
from baton.conformance.state.attempt import Attempt
from baton.v1 import worker_pb2 as pb


def place(attempt: Attempt) -> pb.Order:
    order = pb.Order(place=attempt.place)
    if attempt.packed:
        order.place.packed_token_ids = array("i", order.place.token_ids).tobytes()
        order.place.ClearField("token_ids")
    return order


def batch(*chunks: tuple[Attempt, int, int]) -> pb.Order:
    ranges = [pb.Chunk(attempt=attempt.id, start=start, end=end) for attempt, start, end in chunks]
    return pb.Order(batch=pb.Batch(chunks=ranges))


def grant(attempt: Attempt, position: int | None = None) -> pb.Order:
    """By default, just enough to finish: the last token never gets KV."""
    position = attempt.limit - 1 if position is None else position
    return pb.Order(grants=pb.Grants(attempts=[attempt.id], positions=[position]))


def pull(attempt: Attempt, address: str, offer: Offer) -> pb.Order:
    order = pb.Pull(
        attempt=attempt.id,
        source_address=address,
        source_attempt=offer.whole.attempt,
        source_secret=offer.whole.secret,
        end=attempt.length - 1,
    )
    return pb.Order(pull=order)


def redeem(attempt: Attempt, ticket: bytes) -> pb.Order:
    end = attempt.place.prompt_tokens - 1
    return pb.Order(pull=pb.Pull(attempt=attempt.id, end=end, ticket=ticket))


def pause(attempt: Attempt) -> pb.Order:
    return pb.Order(pause=attempt.id)


def swap_out(attempt: Attempt) -> pb.Order:
    return pb.Order(swap_out=attempt.id)


def swap_in(attempt: Attempt) -> pb.Order:
    return pb.Order(swap_in=attempt.id)


def release(attempt: Attempt) -> pb.Order:
    return pb.Order(release=attempt.id)


def drop(block_hashes: Sequence[int]) -> pb.Order:
    return pb.Order(drop_blocks=pb.DropBlocks(block_hashes=block_hashes))


def demote(block_hashes: Sequence[int]) -> pb.Order:
    return pb.Order(demote_blocks=pb.DemoteBlocks(block_hashes=block_hashes))
