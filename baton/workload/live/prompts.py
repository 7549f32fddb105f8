"""Makes up the token ids of a trace's prompts."""

from array import array
from hashlib import shake_128
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from baton.workload.rows import TraceRow


class Prompts:
    """Equal leading `hash_ids` give equal prefixes. Nothing else is shared, nor between seeds."""

    def __init__(self, vocab_size: int, seed: int) -> None:
        self._vocab_size = vocab_size
        self._seed = b"%d" % seed

    def make(self, index: int, row: TraceRow) -> list[int]:
        left, pieces = row.input_length, []
        prefix = shake_128(self._seed)
        for hash_id in row.hash_ids[: -(-left // row.hash_block_tokens)]:
            prefix.update(b",%d" % hash_id)
            tokens = min(left, row.hash_block_tokens)
            pieces.append(prefix.digest(4 * tokens))
            left -= tokens
        pieces.append(shake_128(b"%s;%d" % (self._seed, index)).digest(4 * left))
        token_ids: list[int] = (np.frombuffer(b"".join(pieces), "<u4") % self._vocab_size).tolist()
        return token_ids


class Transcript(NamedTuple):
    """A turn's prompt and its real answer."""

    row: TraceRow
    token_ids: "array[int]"

    def carry_into(self, prompt: list[int], row: TraceRow) -> None:
        """Overwrites as much of a later turn's prompt as the two share by their `hash_ids`."""
        pairs = zip(self.row.hash_ids, row.hash_ids, strict=False)
        blocks = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        shared = self.token_ids[: min(blocks * row.hash_block_tokens, len(prompt))]
        prompt[: len(shared)] = shared
