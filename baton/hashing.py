"""Content hashes of a prompt's KV blocks, by which workers share and cache them."""

import secrets
from array import array
from collections import OrderedDict
from collections.abc import Iterable

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

# XXH3 of eight bytes can be run backwards, so whoever knew the salt could choose every result.
_RECHAIN_SALT = secrets.token_hex()
_RUN_BLOCKS = 128
_REMEMBERED_RUNS = 32_768  # 45 MB, for 67 million tokens in blocks of 16

Spans = Iterable[tuple[int, int, bytes]]


class BlockHasher:
    """Remembers the hashes of long prompts, so that a next turn costs only its new blocks."""

    def __init__(self, most_runs: int = _REMEMBERED_RUNS) -> None:
        self._most_runs = most_runs
        # By the hash before a run of blocks and a digest of its tokens, least recently used first.
        self._runs: OrderedDict[tuple[int, int, int], array[int]] = OrderedDict()

    def __call__(
        self, token_ids: "array[int]", block_tokens: int, salt: str, encoder_spans: Spans = ()
    ) -> "array[int]":
        """One hash for each full block before the last token, which is always computed.

        Each hash is seeded with the one before, so equal hashes mean equal prefixes. Prompts with
        different salts share nothing. A span is (start, length, data), and marks its first block.
        """
        blocks, seed = (len(token_ids) - 1) // block_tokens, first_seed(salt)
        tokens, marks = (
            memoryview(token_ids)[: blocks * block_tokens],
            _marks(encoder_spans, block_tokens),
        )
        hashes, run_tokens = array("Q"), _RUN_BLOCKS * block_tokens
        for end in range(run_tokens, min([blocks, *marks]) * block_tokens + 1, run_tokens):
            hashes += self._run(tokens[end - run_tokens : end], block_tokens, seed)
            seed = hashes[-1]
        contents = _blocks_of(tokens[len(hashes) * block_tokens :], block_tokens)
        for block, mark in marks.items():
            if block < blocks:
                contents[block - len(hashes)] += mark
        return hashes + _chain(contents, seed)

    def _run(self, tokens: memoryview, block_tokens: int, seed: int) -> "array[int]":
        key = (seed, block_tokens, xxh3_128_intdigest(tokens, seed))
        if hashes := self._runs.get(key):
            self._runs.move_to_end(key)
            return hashes
        hashes = self._runs[key] = _chain(_blocks_of(tokens, block_tokens), seed)
        if len(self._runs) > self._most_runs:
            self._runs.popitem(last=False)
        return hashes


block_hashes = BlockHasher()


def first_seed(salt: str) -> int:
    """What the hash of a prompt's first block is seeded with."""
    return xxh3_64_intdigest(salt.encode())


def chain_blocks(token_ids: "array[int]", block_tokens: int, seed: int) -> "array[int]":
    """One hash for each full block of tokens that follow the block whose hash is `seed`."""
    whole = len(token_ids) // block_tokens * block_tokens
    return _chain(_blocks_of(memoryview(token_ids)[:whole], block_tokens), seed)


def rechain(hashes: Iterable[int]) -> "array[int]":
    """Makes an engine's hashes like ours, so that equal ones follow equal ones whatever it sent."""
    return _chain((each.to_bytes(8) for each in hashes), first_seed(_RECHAIN_SALT))


def _marks(encoder_spans: Spans, block_tokens: int) -> dict[int, bytes]:
    """What the spans add to the contents of their first blocks."""
    marks: dict[int, bytes] = {}
    for start, length, data in encoder_spans:
        block = start // block_tokens
        marks[block] = marks.get(block, b"") + b"%d,%d,%d;" % (
            start,
            length,
            xxh3_64_intdigest(data),
        )
    return marks


def _blocks_of(tokens: memoryview, block_tokens: int) -> list[bytes]:
    contents: list[bytes] = np.frombuffer(tokens, f"V{block_tokens * tokens.itemsize}").tolist()
    return contents


def _chain(contents: Iterable[bytes], digest: int) -> "array[int]":
    return array("Q", [digest := xxh3_64_intdigest(content, digest) for content in contents])
