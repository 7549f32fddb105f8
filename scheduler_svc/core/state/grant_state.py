"""Which of a worker's decodes need a new grant, and which are kept short of one on purpose."""

from typing import Generic, TypeVar

T = TypeVar("T")  # an attempt


class GrantState(Generic[T]):
    def __init__(self) -> None:
        self.due: dict[T, None] = {}  # running low
        self.out_of_blocks: list[T] = []  # of those, the ones that wait for a free block
        self.throttled: dict[T, float] = {}  # slowed to their targets, with their next turn
        self.skipping: dict[T, None] = {}  # skipping steps for a more urgent request
        self.skipping_for: T | None = None  # if that is a prompt
        self.skipping_until_s = 0.0
        self.targets_changed = False  # among the decodes, since then

    def skip_until(self, at_s: float, prompt: T | None = None) -> None:
        self.skipping_for, self.skipping_until_s = prompt, at_s
        self.targets_changed = False

    def stop_skipping(self, attempt: T) -> None:
        del self.skipping[attempt]
        self.due[attempt] = None

    def take_due(self, turn_s: float) -> list[T]:
        """Those running low, and the throttled whose turn comes by then."""
        due = list(self.due)
        if self.throttled or self.skipping:
            due = [a for a in due if a not in self.throttled and a not in self.skipping]
        self.due.clear()
        return due + [attempt for attempt, at_s in self.throttled.items() if at_s <= turn_s]

    def throttle(self, attempt: T, every_s: float, now_s: float) -> None:
        self.throttled[attempt] = max(self.throttled.get(attempt, now_s) + every_s, now_s)

    def end_throttling(self) -> None:
        self.throttled.clear()

    def renewed(self, attempt: T, whole: bool, throttled: bool) -> None:
        """One that got less than the `whole` of what it was meant to stays due."""
        if not (whole and throttled):
            self.throttled.pop(attempt, None)
        if not whole:
            self.due[attempt] = None

    def forget(self, attempt: T) -> None:
        self.due.pop(attempt, None)
        self.throttled.pop(attempt, None)
        self.skipping.pop(attempt, None)
