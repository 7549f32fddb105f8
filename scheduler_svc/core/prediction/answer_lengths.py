"""What recent answers say about how long the next will be."""

from collections import Counter, deque

from scheduler_svc.core import tuning


class AnswerLengths:
    """For each priority apart, since a batch job's answers say nothing of a chat's."""

    def __init__(self) -> None:
        self._recent: dict[int, deque[int]] = {}  # the priority seen last comes last
        self._seen: Counter[int] = Counter()
        self._reach: dict[int, int] = {}

    def nearly_all_reach(self, urgency: int) -> int:
        """In tokens."""
        return self._reach.get(urgency, tuning.FIRST_ANSWER_TOKENS)

    def observe(self, urgency: int, tokens: int) -> None:
        if tokens < 2:
            return  # it was never decoded
        recent = self._recent[urgency] = self._recent.pop(
            urgency, deque(maxlen=tuning.RECENT_ANSWERS)
        )
        recent.append(tokens)
        self._seen[urgency] += 1
        if self._seen[urgency] % tuning.ANSWERS_BETWEEN_SORTS == 0:
            self._reach[urgency] = sorted(recent)[int(tuning.SHORT_ANSWER_SHARE * len(recent))]
        if len(self._recent) > tuning.TRACKED_PRIORITIES:
            stalest = next(iter(self._recent))
            del self._recent[stalest], self._seen[stalest]
            self._reach.pop(stalest, None)
