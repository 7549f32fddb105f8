"""The toy model's definition, in plain Python with no blocks and no batches.

All arithmetic is modulo 2**64. A token's KV is that of the token before it, plus a hash of the
token and its position. The next token is a hash of the sum of KV[i] * RADIX**i.
"""

from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import xxhash
from numpy.typing import NDArray

CONTEXT_TOKENS = 32_768
EOS_TOKEN_ID = 256
VOCAB_SIZE = 257
RADIX = 0x9E3779B97F4A7C15
MASK = 2**64 - 1

Words = TypeVar("Words", int, NDArray[Any])


def mix(words: Words) -> Words:
    """SplitMix64's finalizer, for one number or an array of uint64."""
    words = ((words ^ (words >> 30)) * 0xBF58476D1CE4E5B9) & MASK
    words = ((words ^ (words >> 27)) * 0x94D049BB133111EB) & MASK
    mixed: Words = words ^ (words >> 31)
    return mixed


def weights_salt(weights: str) -> int:
    return xxhash.xxh64_intdigest(weights.encode(errors="backslashreplace"))


def span_features(data: bytes) -> int:
    return xxhash.xxh64_intdigest(data)


def seed_salt(seed: int) -> int:
    return (seed * RADIX + 1) & MASK


def reference_answer(
    prompt: str | Sequence[int],
    max_tokens: int,
    *,
    temperature: float = 0,
    seed: int = 0,
    ignore_eos: bool = False,
    stop_token_ids: Collection[int] = (),
    encoder_spans: Sequence[tuple[int, int, bytes]] = (),
    weights: str = "",
) -> list[int]:
    """What a toy cluster must answer, with the stop token if one came.

    Text stands for its UTF-8 bytes. A span is (start, length, data). `weights` is --toy-weights.
    """
    inputs = list(prompt.encode() if isinstance(prompt, str) else prompt)
    for start, length, data in encoder_spans:
        inputs[start : start + length] = [span_features(data)] * length
    stops = {*stop_token_ids} if ignore_eos else {*stop_token_ids, EOS_TOKEN_ID}
    salt, prompt_tokens = weights_salt(weights), len(inputs)
    randomness = seed_salt(seed) if temperature > 0 else 0
    kv, digest, power = 0, 0, 1
    for position in range(min(prompt_tokens + max_tokens, CONTEXT_TOKENS) - 1):
        kv = (kv + mix(((inputs[position] ^ salt) + position * RADIX) & MASK)) & MASK
        digest = (digest + kv * power) & MASK
        power = power * RADIX & MASK
        if position + 1 >= prompt_tokens:
            inputs.append(mix(digest ^ randomness) % VOCAB_SIZE)
            if inputs[-1] in stops:
                break
    return inputs[prompt_tokens:]
