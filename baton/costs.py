"""The model of a step's time that workers, the scheduler and the simulator share."""

import math
from dataclasses import dataclass
from typing import NamedTuple


class StepShape(NamedTuple):
    """What one forward pass does. See StepSample in common.proto."""

    decodes: int = 0
    context_tokens: int = 0
    chunk_tokens: int = 0
    chunk_pairs: float = 0.0

    def with_chunk(self, start: int, end: int) -> "StepShape":
        return StepShape(
            self.decodes,
            self.context_tokens,
            self.chunk_tokens + end - start,
            self.chunk_pairs + (end - start) * (start + end) / 2,
        )


@dataclass(frozen=True, slots=True)
class StepCosts:
    """A roofline for the matrix work, plus attention. See StepCosts in worker.proto."""

    memory_ms: float = 0.0
    memory_token_ms: float = 0.0
    compute_ms: float = 0.0
    compute_token_ms: float = 0.0
    decode_ms: float = 0.0
    context_token_ms: float = 0.0
    pair_ms: float = 0.0

    def step_ms(self, shape: StepShape) -> float:
        decodes, context_tokens, chunk_tokens, chunk_pairs = shape
        tokens = decodes + chunk_tokens
        return (
            max(
                self.memory_ms + self.memory_token_ms * tokens,
                self.compute_ms + self.compute_token_ms * tokens,
            )
            + self.decode_ms * decodes
            + self.context_token_ms * context_tokens
            + self.pair_ms * chunk_pairs
        )

    def largest_chunk(self, shape: StepShape, start: int, limit_ms: float) -> float:
        """The most tokens from `start` that a step can add and still end within `limit_ms`."""
        tokens = shape.decodes + shape.chunk_tokens
        spare_ms = limit_ms - (
            self.decode_ms * shape.decodes
            + self.context_token_ms * shape.context_tokens
            + self.pair_ms * shape.chunk_pairs
        )
        curve, slope = self.pair_ms / 2, self.pair_ms * start
        memory_ms = spare_ms - self.memory_ms - self.memory_token_ms * tokens
        compute_ms = spare_ms - self.compute_ms - self.compute_token_ms * tokens
        return min(
            _largest_root(curve, slope + self.memory_token_ms, memory_ms),
            _largest_root(curve, slope + self.compute_token_ms, compute_ms),
        )


def _largest_root(a: float, b: float, c: float) -> float:
    """The largest x >= 0 with a x² + b x <= c, where a and b are not negative."""
    if c < 0:
        return 0.0
    if c == math.inf or a == b == 0:
        return math.inf
    return c and 2 * c / (b + math.sqrt(b * b + 4 * a * c))
