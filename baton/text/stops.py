"""Stop strings in text that arrives piece by piece."""

from collections.abc import Sequence


class StopFilter:
    """Passes text on, but holds back what may be the start of a stop string."""

    __slots__ = ("_held", "_stops", "matched", "stop_string")

    def __init__(self, stops: Sequence[str]) -> None:
        """No stop string may be empty."""
        self._stops = stops
        self._held = ""
        self.matched = False
        self.stop_string: str | None = None  # the one that matched

    def push(self, text: str) -> str:
        """Returns what is now safe to send. After a match, that is nothing more."""
        if self.matched or not text:
            return ""
        window = self._held + text
        matches = [(at, stop) for stop in self._stops if (at := window.find(stop)) >= 0]
        if matches:
            self.matched, self._held = True, ""
            start, self.stop_string = min(matches)
            return window[:start]
        safe = min((partial_match(window, stop) for stop in self._stops), default=len(window))
        self._held = window[safe:]
        return window[:safe]

    def flush(self) -> str:
        """The answer has ended, so what was held back is no stop string."""
        held, self._held = self._held, ""
        return held


def partial_match(window: str, stop: str) -> int:
    """Where the longest ending of the window that begins the stop string starts."""
    at = window.find(stop[0], max(len(window) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(window[at:]):
        at = window.find(stop[0], at + 1)
    return at if at >= 0 else len(window)
