"""One placed sequence, as the checker knows it."""

from dataclasses import dataclass, field

from baton.v1 import common_pb2
from baton.v1 import worker_pb2 as pb

Kind = int  # a value of UpdateKind

RELEASED = pb.UPDATE_KIND_RELEASED
FINISHED = pb.UPDATE_KIND_FINISHED
FAILED = pb.UPDATE_KIND_FAILED
PAUSED = pb.UPDATE_KIND_PAUSED
SWAPPED_OUT = pb.UPDATE_KIND_SWAPPED_OUT
SWAPPED_IN = pb.UPDATE_KIND_SWAPPED_IN
PULLED = pb.UPDATE_KIND_PULLED
PULL_FAILED = pb.UPDATE_KIND_PULL_FAILED
PREFILLED = pb.UPDATE_KIND_PREFILLED

KIND_NAMES: dict[Kind, str] = {
    value: name.removeprefix("UPDATE_KIND_") for name, value in pb.UpdateKind.items() if value
}


@dataclass(eq=False)
class Attempt:
    place: pb.Place
    packed: bool = False  # its tokens are sent as `packed_token_ids`
    output: list[int] = field(default_factory=list)
    logprobs: list[common_pb2.Logprobs] = field(default_factory=list)
    reply: list[common_pb2.Reply] = field(default_factory=list)
    updates: list[pb.Update] = field(default_factory=list)
    has_kv: bool = False  # for all but its last token, so that a grant can take effect
    grant: int = 0  # the highest that the worker may have acted on
    revoked_by: str = ""  # the order that took its last grant away
    awaits: Kind | None = None  # the update that an order has asked for
    releasing: bool = False

    def __str__(self) -> str:
        return f"attempt {self.id}"

    @property
    def id(self) -> int:
        return self.place.attempt

    @property
    def length(self) -> int:
        return len(self.place.token_ids) + len(self.output)

    @property
    def limit(self) -> int:
        return self.place.prompt_tokens + self.place.sampling.max_tokens

    @property
    def answer(self) -> list[int]:
        """With the part that was placed."""
        return [*self.place.token_ids[self.place.prompt_tokens :], *self.output]

    @property
    def state(self) -> Kind | None:
        return self.updates[-1].kind if self.updates else None

    @property
    def ended(self) -> bool:
        return self.state in (RELEASED, FINISHED, FAILED)

    @property
    def has_output(self) -> bool:
        return bool(self.output or self.reply)

    @property
    def completed_by(self) -> str | None:
        """What has ended its answer, if anything has."""
        if self.output and self.output[-1] in self.place.sampling.stop_token_ids:
            return f"the stop token {self.output[-1]}"
        if self.output and self.length >= self.limit:
            return f"the last of its max_tokens of {self.place.sampling.max_tokens}"
        return None
