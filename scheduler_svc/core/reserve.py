"""How much the answers on one worker are expected to grow beyond their grants."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from scheduler_svc.core.request import Request
    from scheduler_svc.core.worker import Attempt

# Most answers end far short of `max_tokens`, so only a ratio of it is reserved. The ratio halves
# in about 140 quiet steps, and grows at each eviction that a fuller reserve would have avoided.
FIRST_RATIO = 0.3
LEAST_RATIO = 0.02
_DECAY = 0.995
_RAISE = 0.05


class Reserve:
    def __init__(self, clip_tokens: int, block_tokens: int) -> None:
        self.ratio = FIRST_RATIO
        self.certain_tokens = 0  # of `ignore_eos` answers, which will use all that they may
        self._guessed_tokens = 0
        self._clip_tokens = clip_tokens
        self._block_tokens = block_tokens

    @property
    def expected_tokens(self) -> float:
        return self.certain_tokens + self.ratio * self._guessed_tokens

    def expected_of(self, request: Request, granted: int) -> float:
        return self._to_go(request, granted) * (1 if request.ignore_eos else self.ratio)

    def update(self, attempt: Attempt, growing: bool) -> None:
        tokens = self._to_go(attempt.request, attempt.granted) if growing else 0
        if attempt.request.ignore_eos:
            self.certain_tokens += tokens - attempt.reserved
        else:
            self._guessed_tokens += tokens - attempt.reserved
        attempt.reserved = tokens

    def went_well(self) -> None:
        self.ratio = max(LEAST_RATIO, self.ratio * _DECAY)

    def forced_eviction(self) -> None:
        self.ratio = min(1.0, self.ratio + _RAISE)

    def _to_go(self, request: Request, granted: int) -> int:
        """In whole blocks, since what is left of the last granted block is already held."""
        size = self._block_tokens
        tokens = ((request.limit - 2) // size - (granted - 1) // size) * size
        return tokens if request.ignore_eos else min(tokens, self._clip_tokens)
