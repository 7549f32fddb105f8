"""The model of a step's time that workers, the scheduler and the simulator share."""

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
