"""Finds the session that a prompt continues.

A prompt continues the session of the same name whose last prompt it repeats. An id adds to that:
under it, a prompt may also have edited the last one. That ends once the id proves to be shared by
many conversations, since another's prompt with the same system prompt looks just like an edit.
"""

from collections import OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import islice, repeat

from scheduler_svc.core import tuning
from scheduler_svc.core.cache.sessions import Name, Session


@dataclass(slots=True)
class _Lines:
    """The sessions that have one id, in the order of their last turns."""

    sessions: OrderedDict[Session, None] = field(default_factory=OrderedDict)
    false_edits: int = 0  # prompts that went on, though they seemed to have been edited

    @property
    def is_shared(self) -> bool:
        """A few false edits may be the work of an agent's own sub-agents."""
        return self.false_edits >= tuning.LINES_A_SESSION


class SessionIndex:
    def __init__(self, most_edits: int) -> None:
        self._by_name: dict[Name, _Lines] = {}
        self._by_key: dict[tuple[Name, int], Session] = {}
        # The keys of prompts that were taken to have been edited, oldest first.
        self._edited: OrderedDict[int, Name] = OrderedDict()
        self._most_edits = most_edits

    def named(self, name: Name) -> Collection[Session]:
        return lines.sessions if (lines := self._by_name.get(name)) else ()

    def find(self, name: Name, hashes: Sequence[int]) -> Session | None:
        keys = hashes[tuning.SESSION_KEY_STRIDE - 1 :: tuning.SESSION_KEY_STRIDE]
        found = map(self._by_key.get, zip(repeat(name), reversed(keys)))
        repeated = next(filter(None, found), None)
        lines = self._by_name.get(name)
        if lines is None or lines.is_shared:
            return repeated
        recent = islice(reversed(lines.sessions), tuning.LINES_A_SESSION)
        best = max(filter(None, (repeated, *recent)), key=lambda each: each.shared_blocks(hashes))
        if best is repeated or 2 * best.shared_blocks(hashes) < best.blocks:
            return repeated
        if gone_on := [key for key in keys if self._edited.get(key) == name]:
            for key in gone_on:
                del self._edited[key]
            lines.false_edits += 1
            return repeated
        self._note_edit(best, keys)
        return best

    def add(self, session: Session) -> None:
        if session.id:
            lines = self._by_name.setdefault(session.name, _Lines())
            is_crowded = len(lines.sessions) >= tuning.LINES_A_SESSION
            session.has_own_id = not (lines.is_shared or is_crowded)
            lines.sessions[session] = None

    def describe(self, session: Session, hashes: Sequence[int]) -> None:
        """Gives it a new last prompt."""
        blocks = session.blocks = len(hashes)
        session.marks = tuple([hashes[-(1 << back)] for back in range(blocks.bit_length())])
        if session.id:
            self._by_name[session.name].sessions.move_to_end(session)
        # The next prompt may leave out the end of this one, so a second key lies further back.
        stride, back = tuning.SESSION_KEY_STRIDE, tuning.SECOND_KEY_BLOCKS
        last = blocks // stride * stride
        earlier = last - back if last >= back * back else last
        self._unkey(session)
        session.keys = (hashes[last - 1], hashes[earlier - 1]) if last else ()
        self._by_key.update({(session.name, key): session for key in session.keys})

    def remove(self, session: Session) -> None:
        self._unkey(session)
        if session.id:
            sessions = self._by_name[session.name].sessions
            del sessions[session]
            if not sessions:
                del self._by_name[session.name]

    def _note_edit(self, session: Session, keys: Sequence[int]) -> None:
        if session.keys and session.keys[0] not in keys:
            self._edited[session.keys[0]] = session.name
            if len(self._edited) > self._most_edits:
                self._edited.popitem(last=False)

    def _unkey(self, session: Session) -> None:
        for key in zip(repeat(session.name), session.keys):
            if self._by_key.get(key) is session:
                del self._by_key[key]
