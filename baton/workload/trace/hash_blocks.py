"""Works out how many prompt tokens each of a trace's `hash_ids` stands for."""

from collections.abc import Sequence

from baton.workload.rows import HASH_BLOCK_TOKENS, TraceRow
from baton.workload.trace.fields import TraceError

_ASK = "give --hash-block-tokens"


def infer_block_tokens(rows: Sequence[TraceRow], lines: Sequence[int]) -> tuple[int, str]:
    """The size, and what the user should be told unless it is plainly Mooncake's."""
    hashed = [row for row in rows if row.hash_ids]
    # Too few ids may be those of a shared prefix only, unless their number follows the length.
    varied = len({len(row.hash_ids) for row in hashed}) > 1
    for with_answers in (False, True):
        sizes = _sizes_that_fit(hashed, with_answers)
        if HASH_BLOCK_TOKENS in sizes:
            return HASH_BLOCK_TOKENS, ""
        likely = sizes if len(sizes) == 1 else [2**n for n in range(31) if 2**n in sizes]
        if len(likely) == 1 and (likely[0] < HASH_BLOCK_TOKENS or varied):
            return likely[0], f"By their number, hash_ids stand for {likely[0]:,} tokens each."
    for row, line in zip(rows, lines, strict=True):
        if (len(row.hash_ids) - 1) * HASH_BLOCK_TOKENS >= row.input_length + row.output_length:
            raise TraceError(
                f"line {line}: {len(row.hash_ids):,} hash_ids are too many for "
                f"{row.input_length:,} tokens at {HASH_BLOCK_TOKENS} each, and the file settles "
                f"no other size; {_ASK}"
            )
    return HASH_BLOCK_TOKENS, (
        f"hash_ids were taken to stand for {HASH_BLOCK_TOKENS} tokens each, and so do not match "
        f"the prompts' lengths. If they stand for another number, {_ASK}."
    )


def _sizes_that_fit(rows: Sequence[TraceRow], with_answers: bool) -> range:
    """Those at which each prompt has an id for every whole block, and perhaps one for the rest."""
    least, most = 1, 2**31
    for row in rows:
        least = max(least, row.input_length // (len(row.hash_ids) + 1) + 1)
        if len(row.hash_ids) > 1:
            tokens = row.input_length + (row.output_length if with_answers else 0)
            most = min(most, (tokens - 1) // (len(row.hash_ids) - 1))
    return range(least, most + 1)
