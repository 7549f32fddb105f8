"""How much the answers on one worker are expected to grow beyond their grants."""

from scheduler_svc.core import tuning


class GrowthForecast:
    """An `ignore_eos` answer is certain to use all that it may. Of others, a ratio is expected."""

    def __init__(self, clip_tokens: int, block_tokens: int) -> None:
        self.ratio = tuning.FIRST_GROWTH_RATIO
        self.tokens = [0, 0]  # that they may yet use, indexed by whether that is certain
        self._clip_tokens = clip_tokens
        self._block_tokens = block_tokens

    @property
    def expected_tokens(self) -> float:
        return self.tokens[True] + self.ratio * self.tokens[False]

    def tokens_to_go(self, limit: int, granted: int, certain: bool) -> int:
        """In whole blocks, since what is left of the last granted block is already held."""
        size = self._block_tokens
        tokens = ((limit - 2) // size - (granted - 1) // size) * size
        return tokens if certain or tokens < self._clip_tokens else self._clip_tokens

    def went_well(self, steps: int = 1) -> None:
        self.ratio = max(tuning.LEAST_GROWTH_RATIO, self.ratio * tuning.GROWTH_RATIO_DECAY**steps)

    def forced_eviction(self) -> None:
        self.ratio = min(1.0, self.ratio + tuning.GROWTH_RATIO_RISE)
