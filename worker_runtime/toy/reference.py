"""The toy model's definition, in plain Python with no blocks and no batches.

All arithmetic is modulo 2**64. A token's KV is that of the token before it, plus a hash of the
token and its position. A hash of the sum of KV[i] * RADIX**i ranks the vocabulary, and the next
token is the first in rank after penalties. In a chat with tools, a script says which is first.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import xxhash
from numpy.typing import NDArray

from worker_runtime.backend import Logprobs, Sampling
from worker_runtime.toy.chat import EOS_TOKEN_ID as EOS_TOKEN_ID
from worker_runtime.toy.chat import has_tools, scripted_token

CONTEXT_TOKENS = 32_768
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


def choose(
    draw: int, sampling: Sampling, history: Sequence[int], prompt_tokens: int
) -> tuple[int, Logprobs]:
    """The token that a position's hash gives. Probabilities fall by a fixed ratio with the rank."""
    if has_tools(history) and (scripted := scripted_token(history, draw)) is not None:
        draw += scripted - draw % VOCAB_SIZE
    stride = 1 + (draw >> 32) % (VOCAB_SIZE - 1)  # any one visits all tokens, as 257 is prime
    ratio = 0.25 + (draw >> 56) / 512
    ranks = range(VOCAB_SIZE if sampling.penalizes else sampling.logprobs or 1)
    token_ids = [(draw + rank * stride) % VOCAB_SIZE for rank in ranks]
    logprobs = [math.log(1 - ratio) + rank * math.log(ratio) for rank in ranks]
    best = 0
    if sampling.penalizes:
        seen, counts = set(history), Counter(history[prompt_tokens:])
        scores = [
            logprob * (sampling.repetition_penalty if token_id in seen else 1)
            - sampling.presence_penalty * (token_id in counts)
            - sampling.frequency_penalty * counts[token_id]
            for token_id, logprob in zip(token_ids, logprobs, strict=True)
        ]
        best = scores.index(max(scores))
    top = sampling.logprobs or 0
    return token_ids[best], Logprobs(logprobs[best], token_ids[:top], logprobs[:top])


def reference_answer(prompt: str | Sequence[int], max_tokens: int, **options: Any) -> list[int]:
    """What a toy cluster must answer, with the stop token if one came.

    The options are those of `reference_logprobs`.
    """
    return [token_id for token_id, _ in reference_logprobs(prompt, max_tokens, **options)]


def reference_logprobs(
    prompt: str | Sequence[int],
    max_tokens: int,
    *,
    ignore_eos: bool = False,
    stop_token_ids: Collection[int] = (),
    encoder_spans: Sequence[tuple[int, int, bytes]] = (),
    weights: str = "",
    context_tokens: int = CONTEXT_TOKENS,
    **options: Any,
) -> list[tuple[int, Logprobs]]:
    """Each token of the answer with its logprobs. The other options are the fields of `Sampling`.

    Text stands for its UTF-8 bytes. A span is (start, length, data). `weights` is --toy-weights.
    """
    sampling = Sampling(**options)
    tokens = list(prompt.encode() if isinstance(prompt, str) else prompt)
    features = {
        position: span_features(data)
        for start, length, data in encoder_spans
        for position in range(start, start + length)
    }
    stops = {*stop_token_ids} if ignore_eos else {*stop_token_ids, EOS_TOKEN_ID}
    salt, prompt_tokens = weights_salt(weights), len(tokens)
    randomness = seed_salt(sampling.seed) if sampling.temperature > 0 else 0
    answer = []
    kv, digest, power = 0, 0, 1
    for position in range(min(prompt_tokens + max_tokens, context_tokens) - 1):
        word = features.get(position, tokens[position]) ^ salt
        kv = (kv + mix((word + position * RADIX) & MASK)) & MASK
        digest = (digest + kv * power) & MASK
        power = power * RADIX & MASK
        if position + 1 >= prompt_tokens:
            answer.append(choose(mix(digest ^ randomness), sampling, tokens, prompt_tokens))
            tokens.append(answer[-1][0])
            if tokens[-1] in stops:
                break
    return answer
