"""The requests that an engine announces as its own."""

from dataclasses import dataclass, field

from baton.conformance.results import Violation
from baton.v1 import worker_pb2 as pb

_ENDINGS = (pb.OWN_EVENT_KIND_FINISHED, pb.OWN_EVENT_KIND_ABORTED)


@dataclass(eq=False)
class OwnRequest:
    handle: int
    output_tokens: int
    observed: bool
    events: list[int] = field(default_factory=list)

    @property
    def ended(self) -> bool:
        return bool(self.events) and self.events[-1] in _ENDINGS


class OwnRequests:
    def __init__(self) -> None:
        self.live: dict[int, OwnRequest] = {}

    def apply(self, news: pb.OwnNews) -> None:
        """Raises Violation."""
        for announced in news.announced:
            self._announce(announced)
        if len(news.handles) != len(news.output_tokens):
            counts = f"{len(news.handles)} handles and {len(news.output_tokens)} output_tokens"
            raise Violation(f"Its OwnNews has {counts}. Give one count for each handle.")
        for handle, tokens in zip(news.handles, news.output_tokens, strict=True):
            request = self._find(handle)
            if tokens < request.output_tokens:
                raise Violation(
                    f"Own request {handle} went from {request.output_tokens} tokens to {tokens}. "
                    "`output_tokens` counts the whole answer so far, even after an eviction."
                )
            request.output_tokens = tokens
        for event in news.events:
            if not event.kind or event.kind not in pb.OwnEventKind.values():
                raise Violation(
                    f"It reported an OwnEvent of kind {event.kind}, which is not valid."
                )
            self._find(event.handle).events.append(event.kind)
            if event.kind in _ENDINGS:
                del self.live[event.handle]

    def _announce(self, request: pb.OwnRequest) -> None:
        handle = request.handle
        if handle in self.live:
            raise Violation(f"It announced the handle {handle} twice. Announce it once an epoch.")
        if not request.prompt_tokens:
            raise Violation(f"Own request {handle} has no prompt_tokens. It needs at least 1.")
        self.live[handle] = OwnRequest(handle, request.output_tokens, request.observed)

    def _find(self, handle: int) -> OwnRequest:
        if handle not in self.live:
            raise Violation(
                f"It reported on own request {handle}, which has ended or was not announced. "
                "Announce each request first, and again in each new epoch."
            )
        return self.live[handle]
