"""Content hashes of a prompt's KV blocks, by which workers share and cache them."""

from array import array
from collections.abc import Iterable

from xxhash import xxh3_64_intdigest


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

    tokens = token_ids.tobytes()
    stride = block_tokens * token_ids.itemsize
    hashes = array("Q")
    digest = xxh3_64_intdigest(salt.encode())
    for block in range((len(token_ids) - 1) // block_tokens):
        content = tokens[block * stride : (block + 1) * stride]
        digest = xxh3_64_intdigest(content + spans_by_block.get(block, b""), digest)
        hashes.append(digest)
    return hashes
