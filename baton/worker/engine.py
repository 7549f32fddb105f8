"""What an engine implements to become a worker."""
# ruff: noqa: B027  (the empty methods are optional ones)

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from baton.costs import StepShape
from baton.v1 import common_pb2, worker_pb2
from baton.worker.sequence import Sequence
from baton.worker.tiers import CacheTiers

# Runs a function on the model's thread, unless its copy has ended by then. The future is done in
# either case. Functions run in order, and one that raises ends the copy. A step may be under way,
# if the engine overlaps, but none that writes memory which has been released.
Commit = Callable[[Callable[[], object]], "asyncio.Future[None]"]


class SequenceError(Exception):
    """One sequence cannot go on. The message reaches the scheduler, so it must not quote tokens.

    Of any other exception only the type is passed on.
    """


class InvalidRequest(SequenceError):
    """The request itself is at fault, so it is not tried again and its client gets the message."""


@dataclass(slots=True)
class Work:
    """The tokens of one sequence to compute in a step: a chunk of its prompt, or one to decode."""

    sequence: Sequence
    start: int
    end: int
    samples: bool  # it reaches the sequence's end, so the step owes it a token
    encode: tuple[int, ...] = ()  # indexes of the encoder spans to encode first
    # For a decode whose token the step launched just before is still to give: its index in that
    # step's `token_ids`. Only if the engine overlaps, and never for a sequence with penalties.
    fed_from: int | None = None


@dataclass(slots=True)
class Output:
    """What a step gives."""

    token_ids: list[int]  # one for each item that `samples`
    # One for each of those whose sequence has `sampling.logprobs`. Goes with `abilities.logprobs`.
    logprobs: list[common_pb2.Logprobs] = field(default_factory=list)
    # The attempts whose grammar was not ready. Their tokens are dropped, and will be asked again.
    late: list[int] = field(default_factory=list)


def shape_of(work: list[Work]) -> StepShape:
    """The sizes that a step's time depends on. Call it before the step's tokens are appended."""
    contexts = [item.end for item in work if item.sequence.prefilled or item.fed_from is not None]
    shape = StepShape(len(contexts), sum(contexts))
    for item in work if len(contexts) < len(work) else ():
        if not item.sequence.prefilled and item.fed_from is None:
            shape = shape.with_chunk(item.start, item.end)
    return shape


class Engine(ABC):
    """A model and its memory. Only `describe` and `step` are required.

    Methods run one at a time on the model's thread, but for the `async` ones, which run on the
    network loop. An exception in a method that is given a sequence fails that sequence only.
    """

    #: Sent when the scheduler asks. None: the model takes and returns token ids only.
    tokenizer: worker_pb2.Tokenizer | None = None
    #: Whether it implements `launch`, so that a step can be planned while the last one runs.
    overlaps: bool = False
    #: Obeys CopyBlocks, DropBlocks and ShareBlocks. None: its cache stays on its device.
    cache_tiers: CacheTiers | None = None

    @abstractmethod
    def describe(self) -> worker_pb2.Hello:
        """The model, budgets, abilities, costs and cache. Called before each attach.

        The SDK adds the protocol version, name, role, instance and tokenizer digest.
        """

    @abstractmethod
    def step(self, work: list[Work]) -> list[int] | Output:
        """Computes the work, decodes first, and returns a token for each item that `samples`.

        If it raises, it is called again with each half of the work, so it must be safe to repeat.
        """

    def launch(self, work: list[Work]) -> Callable[[], Output]:
        """Starts what `step` does, and returns a function that waits for it, on another thread.

        Steps must run in the order launched. At most two are under way, and a sequence may be
        released while the second still computes it. After an error, `step` gets the work.
        """
        raise NotImplementedError("an engine that overlaps must implement launch")

    def written(self, work: list[Work]) -> None:
        """The work's KV is complete, and is about to be reported."""

    def place(self, sequence: Sequence) -> None:
        """Takes on a sequence. It computes nothing yet."""

    def release(self, sequence: Sequence) -> None:
        """Frees all that a placed sequence holds, on the device and the host.

        With `abilities.answer_cache`, it caches the blocks that `sequence.answer_hashes` names.
        """

    def demote_blocks(self, block_hashes: list[int]) -> None:
        """Obeys DemoteBlocks. Goes with `abilities.answer_cache`."""

    def held_tokens(self, sequence: Sequence) -> int:
        """How many leading tokens have KV by now, counting what a prefix cache supplies."""
        return sequence.computed

    def advance_grammar(self, sequence: Sequence) -> None:
        """A sequence with a grammar has one more token, and goes on."""

    def is_grammar_ready(self, sequence: Sequence) -> bool:
        """Whether a sequence with a grammar may sample in the next step. It must not block.

        Until it may, it is asked again before each step, or every millisecond.
        """
        return True

    async def swap_out(self, sequence: Sequence, commit: Commit) -> int:
        """Moves the KV to the host, and returns the tokens copied. Goes with `host_blocks`.

        The sequence is in no step meanwhile. Its blocks are freed through `commit`.
        """
        raise SequenceError("this worker cannot swap")

    async def swap_in(self, sequence: Sequence, commit: Commit) -> int:
        """Moves the KV back, through `commit`, and returns the tokens copied."""
        raise SequenceError("this worker cannot swap")

    async def pull(self, sequence: Sequence, order: worker_pb2.Pull, commit: Commit) -> int:
        """Fetches the KV from `sequence.computed` to `order.end`, and returns the tokens copied.

        It writes to the sequence's memory only through `commit`, and is cancelled if the sequence
        ends first. Goes with `abilities.transfer`.
        """
        raise SequenceError("this worker cannot pull KV")

    async def prefetch(self, order: worker_pb2.Prefetch, commit: Commit) -> None:
        """Fetches blocks into the cache, through `commit`. Goes with `abilities.prefetch`."""

    def check_device(self) -> None:
        """Called after an error. Raises if the device is unusable, which ends the worker."""

    async def start(self) -> None:
        """Starts what the engine runs on the network loop, before the first attach."""

    async def stop(self) -> None:
        """Stops it again, as the worker ends."""

    def close(self) -> None:
        """Frees the model, last of all. Skipped if the worker ends in the middle of a long step."""
