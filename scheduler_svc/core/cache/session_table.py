"""The sessions that are remembered, and when each is likely to be back."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence

from scheduler_svc.core import tuning
from scheduler_svc.core.cache.return_times import ReturnTimes
from scheduler_svc.core.cache.session_index import SessionIndex
from scheduler_svc.core.cache.sessions import Name, Session, Turn


class Sessions:
    """`forget` is told of each session that has ended or is dropped, once it has no live turn."""

    def __init__(self, limit: int, forget: Callable[[Session], None], learns: bool = True) -> None:
        self._learns = learns  # when they come back
        self._limit = limit
        self._forget = forget
        # Each in the order of their last turns.
        self._all: OrderedDict[Session, None] = OrderedDict()
        self._unproven: OrderedDict[Session, None] = OrderedDict()
        self._by_tenant: dict[str, OrderedDict[Session, None]] = {}
        self._index = SessionIndex(limit)
        self._lone, self._quick, self._slow = ReturnTimes(), ReturnTimes(), ReturnTimes()
        self._miss_share = self._missed_at_s = 0.0

    def __len__(self) -> int:
        return len(self._all)

    def begin_turn(self, name: Name, hashes: Sequence[int], arrival_s: float) -> Turn:
        """In the session that the prompt continues or begins."""
        session = self._index.find(name, hashes) or self._add(name, arrival_s)
        shared = session.shared_blocks(hashes)
        changed = session.blocks - shared > max(tuning.SESSION_KEY_STRIDE, session.blocks // 8)
        rewritten = not session.turns and session.has_own_id and len(self._index.named(name)) > 1
        turn = Turn(session, shared, not session.turns, changed or rewritten)
        if session.turns and not session.live:
            gap_s = max(arrival_s - session.idle_since_s, tuning.LEAST_GAP_S)
            # A geometric mean, so that one long pause says little about the next.
            weight = max(tuning.GAP_SMOOTHING, 1 / session.turns)
            session.gap_s *= (gap_s / session.gap_s) ** weight
            if session.pause:
                session.pause.length_s = gap_s
        session.turns += 1
        session.live += 1
        if session.proven:
            self._unproven.pop(session, None)
        else:
            self._unproven[session] = None
        self._index.describe(session, hashes)
        self._all.move_to_end(session)
        self._by_tenant[session.tenant].move_to_end(session)
        return turn

    def end_turn(self, turn: Turn, now_s: float) -> None:
        session = turn.session
        turn.set_resident(False)
        turn.set_deferred(False)
        session.live -= 1
        session.idle_since_s = now_s
        if session.live:
            return
        if session.ended:
            self._forget(session)
            return
        if session.proven:
            session.kind = self._slow if session.gap_s > tuning.SLOW_GAP_S else self._quick
        session.pause = session.kind.begin_pause(now_s) if self._learns else None

    def miss_share(self, now_s: float) -> float:
        """Of recent turns, those that came back to find their KV gone."""
        return self._miss_share * math.exp2((self._missed_at_s - now_s) / tuning.MISS_HALF_LIFE_S)

    def note_return(self, missed: bool, now_s: float) -> None:
        share = self.miss_share(now_s)
        self._miss_share, self._missed_at_s = (
            share + tuning.MISS_SMOOTHING * (missed - share),
            now_s,
        )

    def end(self, name: Name) -> None:
        for session in list(self._index.named(name)):
            self.drop(session)

    def drop(self, session: Session) -> None:
        if session.ended:
            return
        session.ended = True
        own = self._by_tenant[session.tenant]
        del self._all[session], own[session]
        self._unproven.pop(session, None)
        if not own:
            del self._by_tenant[session.tenant]
        self._index.remove(session)
        if not session.live:
            self._forget(session)

    def is_expected_back(self, session: Session, now_s: float) -> bool:
        return not session.ended and (session.proven or not self._lone.are_rare(now_s))

    def _add(self, name: Name, now_s: float) -> Session:
        tenant, session_id = name
        full = len(self._all) >= self._limit
        if full and len(self._unproven) >= tuning.LONE_SHARE_OF_SESSIONS * self._limit:
            self.drop(next(iter(self._unproven)))
        elif full:
            # A tenant with more than its share pushes out its own.
            own = self._by_tenant.get(tenant, ())
            greedy = len(own) * len(self._by_tenant) >= self._limit
            self.drop(next(iter(own if greedy else self._all)))
        session = Session(tenant, session_id, now_s, self._lone)
        self._all[session] = self._by_tenant.setdefault(tenant, OrderedDict())[session] = None
        self._index.add(session)
        return session
