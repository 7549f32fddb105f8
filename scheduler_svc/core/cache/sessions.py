"""Conversations: which one a prompt continues, and when each is likely to be back."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from scheduler_svc.core import tuning
from scheduler_svc.core.cache.return_times import Pause, ReturnTimes

Name = tuple[str, str]  # a tenant, and its id for a session


@dataclass(slots=True, eq=False)
class Session:
    """One line of turns. Several may have one id, as an agent and its sub-agents do."""

    tenant: str
    id: str
    idle_since_s: float
    kind: ReturnTimes
    gap_s: float = tuning.FIRST_GAP_S  # its usual time from the end of a turn to the next
    pause: Pause | None = None
    urgency: int = 0
    ttft_slo_ms: float = 0.0
    turns: int = 0
    live: int = 0  # turns that have not ended
    resident: int = 0  # those of them that have their prompts on a device
    deferred: int = 0  # and those that wait for the session to be let in
    unsaved: bool = False  # its last turn's KV is on a device only
    ended: bool = False

    # Of its last prompt.
    blocks: int = 0
    marks: tuple[int, ...] = ()  # the hashes 1, 2, 4 and so on blocks before its end
    keys: tuple[int, ...] = ()  # the hashes under which it is found without an id

    @property
    def proven(self) -> bool:
        """It is more than a lone request."""
        return bool(self.id) or self.turns > 1

    def shared_blocks(self, hashes: Sequence[int]) -> int:
        """At least how many a prompt shares with its last."""
        for back, mark in enumerate(self.marks):
            if (at := self.blocks - (1 << back)) < len(hashes) and hashes[at] == mark:
                return at + 1
        return 0

    @property
    def on_device(self) -> bool:
        """A device has a newer turn, which is yet to be saved."""
        return bool(self.resident) or (self.unsaved and not self.live)

    def wanted_in_s(self, now_s: float) -> float:
        if self.live > self.deferred:
            return 0.0
        if self.live:
            return tuning.ABANDONED_AFTER_S / 2
        return self.kind.wanted_in_s(now_s - self.idle_since_s, now_s)


@dataclass(slots=True)
class Turn:
    """A request's part in its session."""

    session: Session
    shared_blocks: int  # with the turn before, at least
    first: bool
    changed: bool  # it lacks much of the last prompt that had its id
    resident: bool = False
    deferred: bool = False
    counted: bool = False  # in the share of misses

    def set_deferred(self, deferred: bool) -> None:
        self.session.deferred += deferred - self.deferred
        self.deferred = deferred

    def set_resident(self, resident: bool) -> None:
        self.session.resident += resident - self.resident
        self.resident = resident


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
        self._by_name: dict[Name, list[Session]] = {}
        self._by_key: dict[int, Session] = {}
        self._lone, self._quick, self._slow = ReturnTimes(), ReturnTimes(), ReturnTimes()
        self._miss_share = self._missed_at_s = 0.0

    def __len__(self) -> int:
        return len(self._all)

    def begin_turn(self, name: Name, hashes: Sequence[int], arrival_s: float) -> Turn:
        """In the session that the prompt continues or begins."""
        session = self._find(name, hashes) or self._add(name, arrival_s)
        shared = session.shared_blocks(hashes)
        changed = session.blocks - shared > max(tuning.SESSION_KEY_STRIDE, session.blocks // 8)
        rewritten = not session.turns and len(self._by_name.get(name, ())) > 1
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
        self._describe(session, hashes)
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
        for session in self._by_name.get(name, [])[:]:
            self.drop(session)

    def drop(self, session: Session) -> None:
        if session.ended:
            return
        session.ended = True
        name, own = (session.tenant, session.id), self._by_tenant[session.tenant]
        del self._all[session], own[session]
        self._unproven.pop(session, None)
        if not own:
            del self._by_tenant[session.tenant]
        self._unkey(session)
        if session.id:
            self._by_name[name].remove(session)
            if not self._by_name[name]:
                del self._by_name[name]
        if not session.live:
            self._forget(session)

    def is_expected_back(self, session: Session, now_s: float) -> bool:
        return not session.ended and (session.proven or not self._lone.are_rare(now_s))

    def _find(self, name: Name, hashes: Sequence[int]) -> Session | None:
        if not name[1]:
            stride = tuning.SESSION_KEY_STRIDE
            found = map(self._by_key.get, reversed(hashes[stride - 1 :: stride]))
            return next((each for each in filter(None, found) if each.tenant == name[0]), None)
        lines = self._by_name.get(name, [])
        best = max(lines, key=lambda line: line.shared_blocks(hashes), default=None)
        if best and 2 * best.shared_blocks(hashes) >= best.blocks:
            return best
        if len(lines) >= tuning.LINES_A_SESSION:
            self.drop(min(lines, key=lambda line: line.idle_since_s))
        return None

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
        if session_id:
            self._by_name.setdefault(name, []).append(session)
        return session

    def _describe(self, session: Session, hashes: Sequence[int]) -> None:
        blocks = session.blocks = len(hashes)
        session.marks = tuple([hashes[-(1 << back)] for back in range(blocks.bit_length())])
        if session.id:
            return
        # The next prompt may leave out the end of this one, so a second key lies further back.
        stride = tuning.SESSION_KEY_STRIDE
        last = blocks // stride * stride
        back = tuning.SECOND_KEY_BLOCKS
        earlier = last - back if last >= back * back else last
        self._unkey(session)
        session.keys = (hashes[last - 1], hashes[earlier - 1])
        self._by_key.update(dict.fromkeys(session.keys, session))

    def _unkey(self, session: Session) -> None:
        for key in session.keys:
            if self._by_key.get(key) is session:
                del self._by_key[key]
