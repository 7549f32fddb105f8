"""What makes an API: a translation of its body, and a serializer of its answers."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from baton.client import Logprobs
from baton.gateway.http.bodies import Body
from baton.gateway.http.context import BaseContext
from baton.gateway.http.errors import ApiError
from baton.gateway.http.fields import Json
from baton.gateway.http.sse import WAITING
from baton.gateway.reading.request import CompletionRequest
from baton.gateway.reading.ways import CHAT_PATH
from baton.gateway.text.streams import Outcome as Outcome
from baton.text.lanes import Share
from baton.text.parts import Part
from baton.v1.scheduler_pb2 import ModelOffer


class Translation(NamedTuple):
    body: Json  # of Chat Completions
    notes: Any = None  # for the serializer. They may be pickled, so must not have many objects
    fit_max_tokens: bool = False  # a max_tokens that does not fit is lowered, not refused
    truncates: bool = False  # the oldest turns are dropped until the prompt fits


#: It is pure, and defined in a module, since a big body is read in another process.
Translate = Callable[[Json, ModelOffer | None], Translation]


class SerializerArgs(NamedTuple):
    request_id: str
    model: str
    notes: Any
    service_tier: str  # "default", "flex" or "priority"
    request: CompletionRequest | None  # None: it is a passthrough


class Serializer(ABC):
    """Writes the reply to one request, whole or as server-sent events. `index` is a choice's."""

    @abstractmethod
    def full_response(self, outcomes: Sequence[Outcome]) -> dict[str, Any]: ...

    @abstractmethod
    def first_event(self, index: int, prompt_tokens: int) -> str:
        """`prompt_tokens` is an estimate, unless the gateway tokenized the prompt."""

    @abstractmethod
    def part_events(self, index: int, parts: Sequence[Part], logprobs: Sequence[Logprobs]) -> str:
        """A tool call comes whole."""

    @abstractmethod
    def last_event(self, index: int, outcome: Outcome) -> str: ...

    async def save(self, outcomes: Sequence[Outcome]) -> None:  # noqa: B027
        """Called once all answers are whole, before `full_response` or `closing_events`."""

    def closing_events(self, outcomes: Sequence[Outcome]) -> str:
        return ""

    def around_text(self, index: int) -> tuple[str, str] | None:
        """What comes before and after the quoted text in `part_events`, if that never changes."""
        return None

    def keep_alive_event(self) -> str:
        """It may come before `first_event`."""
        return WAITING

    def error_event(self, error: ApiError) -> str | None:
        """It may come before `first_event`. None: as the dialect writes it."""
        return None


class Received(NamedTuple):
    """A request whose key has been checked, and that has no cell yet."""

    context: BaseContext
    body: Body
    share: Share  # for reading the body
    #: Its caller's tenant. Raises ApiError if no scheduler has said who that is.
    find_tenant: Callable[[], Awaitable[str]]
    #: Counts stored JSON that its translation will read. Raises ApiError if that is too much.
    add_history: Callable[[bytes], None]


@dataclass(frozen=True, kw_only=True)
class Api:
    """With no `translate`, the body is a server's own, and so is the reply to a passthrough."""

    translate: Translate | None = None
    serializer: Callable[[SerializerArgs], Serializer] | None = None
    path: str = CHAT_PATH  # the route of a server that the translation is for
    tiers: Mapping[str, str] = field(default_factory=dict)  # more names for service tiers
    field_names: Mapping[str, str] = field(default_factory=dict)  # its own, for errors
    #: Gives the Api for one request, if that depends on what is stored. It may set the session.
    prepare: Callable[[Received], Awaitable["Api"]] | None = None
