"""The stories of requests that have ended, and whom the live ones have displaced."""

from collections import deque
from collections.abc import Sequence

from grpc import StatusCode

from baton.tracing import TraceIds
from scheduler_svc.server.insight import limits
from scheduler_svc.server.insight.story import Story, Victim


class _Shelf:
    def __init__(self) -> None:
        self.stories: deque[Story] = deque()
        self._records = 0

    def add(self, story: Story) -> None:
        self.stories.append(story)
        self._records += len(story.history) + len(story.victims)

    def overflow(self) -> Story | None:
        """Takes the oldest off, if there are too many."""
        if len(self.stories) <= limits.MAX_STORIES and self._records <= limits.MAX_STORY_RECORDS:
            return None
        story = self.stories.popleft()
        self._records -= len(story.history) + len(story.victims)
        return story


class History:
    """A story that falls off the first shelf goes on the second, if it missed a target."""

    def __init__(self) -> None:
        self._recent, self._missed = _Shelf(), _Shelf()
        self._victims: dict[int, list[Victim]] = {}  # by the span of the live winner

    def stories(self) -> list[Story]:
        return [*self._missed.stories, *self._recent.stories]

    def add(self, story: Story) -> None:
        if story.ending and story.ending.code is StatusCode.UNAUTHENTICATED:
            return  # or a stranger could wipe the history
        if story.victims:
            del self._victims[story.ids.span_id]
        self._recent.add(story)
        while old := self._recent.overflow():
            if old.missed:
                self._missed.add(old)
                while self._missed.overflow():
                    pass

    def add_victim(self, victim: Victim) -> None:
        winner = victim.how.winner.tag
        assert isinstance(winner, TraceIds)
        victims = self._victims.setdefault(winner.span_id, [])
        if len(victims) < limits.MAX_VICTIMS:
            victims.append(victim)

    def victims_of(self, winner: TraceIds) -> Sequence[Victim]:
        return self._victims.get(winner.span_id, ())
