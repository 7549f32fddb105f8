"""What a scheduler has counted, as the rows of the usage tables."""

from typing import NamedTuple, Self

from baton.v1 import usage_pb2 as pb

KEYS = ("day", "tenant", "model")
COUNTS = ("requests", "prompt_tokens", "cached_tokens", "output_tokens")

_PART_BYTES = 512  # roughly what one takes beside its fingerprint


class Total(NamedTuple):
    instance: str
    day: str
    tenant: str
    model: str
    requests: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int

    @classmethod
    def read(cls, instance: str, total: pb.UsageTotal) -> Self:
        return cls(instance, *(getattr(total, name) for name in (*KEYS, *COUNTS)))

    @property
    def id(self) -> tuple[str, str, str, str]:
        return self.instance, self.day, self.tenant, self.model


class Part(NamedTuple):
    """See AnswerPart in usage.proto."""

    instance: str
    day: str
    tenant: str
    model: str
    requests: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    number: int
    prompt_digest: bytes
    answer_digest: bytes
    fingerprint: bytes
    resumed_tokens: int | None
    choice: int | None
    complete: bool
    in_doubt: bool
    ended_s: float

    @classmethod
    def read(cls, instance: str, part: pb.AnswerPart) -> Self:
        return cls(
            *Total.read(instance, part.usage),
            part.number,
            part.prompt_digest,
            part.answer_digest,
            part.fingerprint,
            part.resumed_tokens if part.HasField("resumed_tokens") else None,
            part.choice if part.HasField("choice") else None,
            part.complete,
            part.in_doubt,
            part.ended_unix_ms / 1000,
        )

    @property
    def id(self) -> tuple[str, int]:
        return self.instance, self.number

    @property
    def size_bytes(self) -> int:
        return _PART_BYTES + len(self.fingerprint)
