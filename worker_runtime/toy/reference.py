"""The toy model's definition, in plain Python with no blocks and no batches.

All arithmetic is modulo 2**64. A token's KV is that of the token before it, plus a hash of the
token and its position. A hash of the sum of KV[i] * RADIX**i ranks the vocabulary, and the next
token is the first in rank after biases, penalties and any grammar. In a chat with tools, a script
says which is first.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import xxhash
from numpy.typing import NDArray

from baton.v1 import common_pb2
from worker_runtime.backend import Logprobs, Sampling
from worker_runtime.grammar.matchers import Matcher
from worker_runtime.grammar.vocabulary import byte_vocabulary
from worker_runtime.toy.chat import EOS_TOKEN_ID as EOS_TOKEN_ID
from worker_runtime.toy.chat import has_tools, scripted_token

CONTEXT_TOKENS = 32_768
VOCAB_SIZE = 257
RADIX = 0x9E3779B97F4A7C15
MASK = 2**64 - 1
_LEAST_BIASED_LOGPROB = -50.0  # so that a bias of 100 forces a token, as it does in a real model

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
    draw: int,
    sampling: Sampling,
    history: Sequence[int],
    prompt_tokens: int,
    mask: bytes | None = None,
) -> tuple[int, Logprobs]:
    """The token that a position's hash gives. Probabilities fall by a fixed ratio with the rank."""
    if has_tools(history) and (scripted := scripted_token(history, draw)) is not None:
        draw += scripted - draw % VOCAB_SIZE
    stride = 1 + (draw >> 32) % (VOCAB_SIZE - 1)  # any one visits all tokens, as 257 is prime
    ratio = 0.25 + (draw >> 56) / 512

    def token_at(rank: int) -> int:
        return (draw + rank * stride) % VOCAB_SIZE

    def logprob_at(rank: int) -> float:
        return math.log(1 - ratio) + rank * math.log(ratio)

    bits = -1 if mask is None else int.from_bytes(mask, "little")
    ranks = (rank for rank in range(VOCAB_SIZE) if bits >> token_at(rank) & 1)
    if sampling.penalizes or sampling.logit_bias:
        score = _scorer(sampling, history, prompt_tokens)
        best = max(ranks, key=lambda rank: score(token_at(rank), logprob_at(rank)))
    else:
        best = next(ranks)
    top = range(sampling.logprobs or 0)
    return token_at(best), Logprobs(
        logprob_at(best), [*map(token_at, top)], [*map(logprob_at, top)]
    )


def _scorer(
    sampling: Sampling, history: Sequence[int], prompt_tokens: int
) -> Callable[[int, float], float]:
    seen, counts, biases = set(history), Counter(history[prompt_tokens:]), sampling.logit_bias or {}

    def score(token_id: int, logprob: float) -> float:
        if biases:
            logprob = max(logprob, _LEAST_BIASED_LOGPROB)
        return (
            logprob * (sampling.repetition_penalty if token_id in seen else 1)
            + biases.get(token_id, 0)
            - sampling.presence_penalty * (token_id in counts)
            - sampling.frequency_penalty * counts[token_id]
        )

    return score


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
    grammar: common_pb2.Grammar | None = None,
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
    matcher = Matcher(byte_vocabulary(VOCAB_SIZE, [EOS_TOKEN_ID]), grammar) if grammar else None
    answer = []
    kv, digest, power = 0, 0, 1
    for position in range(min(prompt_tokens + max_tokens, context_tokens) - 1):
        word = features.get(position, tokens[position]) ^ salt
        kv = (kv + mix((word + position * RADIX) & MASK)) & MASK
        digest = (digest + kv * power) & MASK
        power = power * RADIX & MASK
        if position + 1 >= prompt_tokens:
            mask = matcher.next_mask() if matcher else None
            answer.append(choose(mix(digest ^ randomness), sampling, tokens, prompt_tokens, mask))
            tokens.append(answer[-1][0])
            if tokens[-1] in stops:
                break
            if matcher:
                matcher.consume(tokens[-1])
    return answer
