"""Sampling and its results, from the protocol's form to the backend's and back."""

from collections.abc import Sequence

from baton.v1 import common_pb2
from baton.worker import InvalidRequest, Output
from worker_runtime.backend import Logprobs, Sampled, Sampling, Slice


def sampling_of(wanted: common_pb2.Sampling, vocab_size: int) -> Sampling:
    """Raises InvalidRequest, since on a GPU a bad index would take the whole device down."""
    logit_bias = dict(wanted.logit_bias) if wanted.logit_bias else None
    if logit_bias and not 0 <= min(logit_bias) <= max(logit_bias) < vocab_size:
        raise InvalidRequest(f"the tokens of logit_bias must be from 0 to {vocab_size - 1}")
    return Sampling(
        wanted.temperature,
        wanted.top_k,
        wanted.top_p if wanted.HasField("top_p") else 1.0,
        wanted.seed,
        wanted.presence_penalty,
        wanted.frequency_penalty,
        wanted.repetition_penalty if wanted.HasField("repetition_penalty") else 1.0,
        wanted.logprobs if wanted.HasField("logprobs") else None,
        wanted.min_p,
        logit_bias,
    )


def output_of(sampled: Sampled, slices: Sequence[Slice], late: list[int]) -> Output:
    if not sampled.logprobs:
        return Output(sampled.token_ids, [], late)
    asks = [item.sampling.logprobs is not None for item in slices if item.sampling]
    chosen = [token_id for token_id, asked in zip(sampled.token_ids, asks, strict=True) if asked]
    logprobs = [_message(*pair) for pair in zip(chosen, sampled.logprobs, strict=True)]
    return Output(sampled.token_ids, logprobs, late)


def _message(token_id: int, logprobs: Logprobs) -> common_pb2.Logprobs:
    message = common_pb2.Logprobs()
    message.chosen.token_id, message.chosen.logprob = token_id, logprobs.chosen
    for top_id, logprob in zip(logprobs.top_token_ids, logprobs.top, strict=True):
        message.top.add(token_id=top_id, logprob=logprob)
    return message
