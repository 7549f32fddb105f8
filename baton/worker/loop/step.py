"""One step, from its plan to its result."""

import threading
import time
from dataclasses import dataclass, field

from baton.v1 import worker_pb2 as pb
from baton.worker.engine import Output, Work, shape_of


@dataclass(slots=True)
class QueuedChunk:
    order: pb.Chunk
    revoked: bool = False
    queued_s: float = field(default_factory=time.monotonic)


class Step:
    def __init__(
        self, decodes: list[Work], chunks: dict[int, Work], batch: list[QueuedChunk] | None
    ) -> None:
        self.work = [*decodes, *chunks.values()]
        self.shape = shape_of(self.work)
        self.batch = batch
        self.chunks = chunks  # by attempt
        sampling = [item.sequence.attempt for item in self.work if item.samples]
        # By attempt, where its token will be in the output.
        self.token_indexes = dict(zip(sampling, range(len(sampling)), strict=True))
        # Attempts that get no token from it, as a grammar was late for it or for the one before.
        self.dropped: set[int] = set()
        self.output: Output | None = None
        self.started_s = 0.0  # when it was launched, or when the step before it ended if later
        self.ended_s = 0.0
        self.ended = threading.Event()

    def end(self, output: Output | None) -> None:
        """From any thread. None: it failed."""
        self.output, self.ended_s = output, time.monotonic()
        self.ended.set()

    def has(self, attempt: int) -> bool:
        return attempt in self.token_indexes or attempt in self.chunks

    @property
    def has_first_token(self) -> bool:
        return any(item.samples for item in self.chunks.values())

    @property
    def failed(self) -> bool:
        return self.ended.is_set() and self.output is None
