"""What recent answers say about how long the next will be."""

from collections import deque

_KEPT = 512
_EVERY = 16
_SHORT_SHARE = 0.02
_FIRST_GUESS = 8


class AnswerLengths:
    def __init__(self) -> None:
        self.nearly_all_reach = _FIRST_GUESS  # tokens
        self._recent: deque[int] = deque(maxlen=_KEPT)
        self._seen = 0

    def observe(self, tokens: int) -> None:
        if tokens < 2:
            return  # it was never decoded
        self._recent.append(tokens)
        self._seen += 1
        if self._seen % _EVERY == 0:
            self.nearly_all_reach = sorted(self._recent)[int(_SHORT_SHARE * len(self._recent))]
