"""Temperature, top-k and top-p, on the logits' device.

The token is the largest of `logit + temperature * noise`, with Gumbel noise that is a hash of the
seed, the position and the token's id. That draws from the softmax with no generator to carry when a
sequence moves. Unlike a search of the cumulative sum, it rarely changes when logits are rounded
differently, as they are in another batch.
"""

import struct
from collections.abc import Callable, Sequence

import numpy as np
import xxhash
from torch import Tensor

from worker_runtime.backend import Sampling
from worker_runtime.models.staging import Staging

# Takes logits, and for each row a temperature, top-k, top-p and a key for the noise.
Pick = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]

_LEAST_TEMPERATURE = 1e-30  # float32 still holds it
_MAX_TEMPERATURE = 1e9  # already uniform, and far from overflow


def sample(
    logits: Tensor,
    samplings: Sequence[Sampling],
    positions: Sequence[int],
    pick: Pick,
    staging: Staging,
) -> Tensor:
    """A token for each row. It never waits for the device, so it queues behind the forward pass."""
    if all(_is_greedy(s) for s in samplings):
        return logits.argmax(dim=1)
    vocab_size = logits.shape[1]
    samplings = [Sampling() if _is_greedy(s) else s for s in samplings]
    temperatures = [min(s.temperature, _MAX_TEMPERATURE) for s in samplings]
    top_ks = [s.top_k if 0 < s.top_k < vocab_size else 0 for s in samplings]
    keys = [_key(s.seed, position) for s, position in zip(samplings, positions, strict=True)]
    return pick(
        logits,
        staging.upload(np.array(temperatures, np.float32)),
        staging.upload(np.array(top_ks, np.int32)),
        staging.upload(np.array([s.top_p for s in samplings], np.float32)),
        staging.upload(np.array(keys, np.int64)),
    )


def _is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < _LEAST_TEMPERATURE or sampling.top_k == 1


def _key(seed: int, position: int) -> int:
    digest = xxhash.xxh3_64_digest(struct.pack("<qq", seed, position))
    return int.from_bytes(digest, "little", signed=True)
