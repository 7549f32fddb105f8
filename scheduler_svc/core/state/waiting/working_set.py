"""The sessions that have been let in and are under way, and the KV that they need together."""

from collections import Counter
from math import inf

from scheduler_svc.core import tuning
from scheduler_svc.core.cache.sessions import Session
from scheduler_svc.core.state.sorted_index import SortedIndex


class WorkingSet:
    """A session counts while it has a turn, and between turns for a long pause of its own."""

    def __init__(self) -> None:
        self._claims: dict[Session, tuple[int, int]] = {}  # its urgency and its tokens
        self._tokens: Counter[int] = Counter()  # by urgency
        self._idle = SortedIndex[Session]()  # by when each stops counting
        self._until_s: dict[Session, float] = {}
        self._last_turn_s = -inf

    def add(self, session: Session, tokens: int) -> None:
        self.discard(session)
        self._claims[session] = (session.urgency, tokens)
        self._tokens[session.urgency] += tokens

    def note_idle(self, session: Session) -> None:
        if session in self._claims and session.live == session.deferred:
            self._last_turn_s = session.idle_since_s
            hold_s = min(tuning.HELD_GAPS * session.gap_s, tuning.LONGEST_HOLD_S)
            self._until_s[session] = session.idle_since_s + hold_s
            self._idle.set(session, self._until_s[session])

    def discard(self, session: Session) -> None:
        if claim := self._claims.pop(session, None):
            urgency, tokens = claim
            self._idle.discard(session)
            self._until_s.pop(session, None)
            self._tokens[urgency] -= tokens
            if not self._tokens[urgency]:
                del self._tokens[urgency]

    def expire(self, now_s: float) -> float:
        """Returns when the next one stops counting."""
        while (at_s := self._next_expiry_s()) <= now_s:
            self.discard(self._idle[0])
        return at_s

    def tokens_besides(self, session: Session) -> int:
        """Of the others that are at least as urgent."""
        tokens = sum([each for urgency, each in self._tokens.items() if urgency <= session.urgency])
        own_urgency, own_tokens = self._claims.get(session, (0, 0))
        return tokens - own_tokens * (own_urgency <= session.urgency)

    def _next_expiry_s(self) -> float:
        if not self._idle:
            return inf
        all_idle = len(self._idle) == len(self._claims)
        quiet_s = self._last_turn_s + tuning.ALL_IDLE_S if all_idle else inf
        return min(self._until_s[self._idle[0]], quiet_s)
