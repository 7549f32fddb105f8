"""One attempt at a request, as a worker holds it."""

from array import array

from baton.hashing import chain_blocks
from baton.v1 import common_pb2, worker_pb2


class Sequence:
    """The SDK keeps it up to date. An engine only reads it."""

    __slots__ = (
        "attempt",
        "computed",
        "grant",
        "has_grammar",
        "live",
        "max_length",
        "penalized",
        "place",
        "prefilled",
        "stop_token_ids",
        "swapped",
        "token_ids",
    )

    def __init__(self, place: worker_pb2.Place, context_tokens: int) -> None:
        if place.packed_token_ids:  # an engine reads only the plain field
            place.token_ids.extend(array("i", place.packed_token_ids).tolist())
            place.ClearField("packed_token_ids")
        self.place = place
        self.attempt = place.attempt
        self.token_ids = list(place.token_ids)  # the prompt, then the answer so far
        self.computed = 0  # tokens that have KV, from the start and with no gap
        self.grant = 0  # it may decode while `computed` is below this
        self.prefilled = False  # it has sampled from its last chunk, or was pulled
        self.swapped = False  # from the start of a swap out to the end of the swap in
        self.live = True  # until it ends
        self.penalized = _has_penalties(place.sampling)
        self.has_grammar = place.sampling.HasField("grammar")
        self.stop_token_ids = frozenset(place.sampling.stop_token_ids)
        max_tokens = place.sampling.max_tokens or context_tokens
        self.max_length = min(place.prompt_tokens + max_tokens, context_tokens)

    def append(self, token_id: int) -> bool:
        """Adds a sampled token, and says whether it ends the answer."""
        self.token_ids.append(token_id)
        self.prefilled = True
        return token_id in self.stop_token_ids or len(self.token_ids) >= self.max_length

    def answer_hashes(self, block_tokens: int) -> "array[int]":
        """The names of the whole blocks with KV after `place.block_hashes`, if they may be cached.

        A step that was launched ahead writes only past them.
        """
        place, start = self.place, len(self.place.block_hashes) * block_tokens
        named = place.cache_answer and place.HasField("hash_seed")
        # A span's data is in the name of its first block, and only the scheduler puts it there.
        if self.swapped or not named or any(span.start >= start for span in place.encoder_spans):
            return array("Q")
        token_ids = array("i", self.token_ids[start : self.computed])
        return chain_blocks(token_ids, block_tokens, place.hash_seed)


def _has_penalties(sampling: common_pb2.Sampling) -> bool:
    repeats = sampling.HasField("repetition_penalty") and sampling.repetition_penalty != 1
    return bool(repeats or sampling.presence_penalty or sampling.frequency_penalty)
