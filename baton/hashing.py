"""Content hashes of a prompt's KV blocks, by which workers share and cache them."""

import secrets
from array import array
from collections.abc import Iterable

import numpy as np
from xxhash import xxh3_64_intdigest

# XXH3 of eight bytes can be run backwards, so whoever knew the salt could choose every result.
_RECHAIN_SALT = secrets.token_hex()


def block_hashes(
    token_ids: "array[int]",
    block_tokens: int,
    salt: str,
    encoder_spans: Iterable[tuple[int, int, bytes]] = (),
) -> "array[int]":
    """One hash for each full block before the last token, which is always computed.

    Each hash is seeded with the one before, so equal hashes mean equal prefixes. Prompts with
    different salts share nothing. A span, as (start, length, data), counts from its first block.
    """
    spans_by_block: dict[int, bytes] = {}
    for start, length, data in encoder_spans:
        block = start // block_tokens
        mark = b"%d,%d,%d;" % (start, length, xxh3_64_intdigest(data))
        spans_by_block[block] = spans_by_block.get(block, b"") + mark

    blocks = (len(token_ids) - 1) // block_tokens
    block_type = f"V{block_tokens * token_ids.itemsize}"
    contents: list[bytes] = np.frombuffer(token_ids, block_type, blocks).tolist()
    for block, marks in spans_by_block.items():
        if block < blocks:
            contents[block] += marks
    return _chain(contents, salt)


def rechain(hashes: Iterable[int]) -> "array[int]":
    """Makes an engine's hashes like ours, so that equal ones follow equal ones whatever it sent."""
    return _chain((each.to_bytes(8) for each in hashes), _RECHAIN_SALT)


def _chain(contents: Iterable[bytes], salt: str) -> "array[int]":
    digest = xxh3_64_intdigest(salt.encode())
    return array("Q", [digest := xxh3_64_intdigest(content, digest) for content in contents])
