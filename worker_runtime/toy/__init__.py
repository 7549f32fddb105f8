"""A model that needs no torch and no download, and whose answer shows any fault in its KV."""

from worker_runtime.toy.model import ToyModel
from worker_runtime.toy.reference import (
    CONTEXT_TOKENS,
    EOS_TOKEN_ID,
    reference_answer,
    reference_logprobs,
)

__all__ = ["CONTEXT_TOKENS", "EOS_TOKEN_ID", "ToyModel", "reference_answer", "reference_logprobs"]
