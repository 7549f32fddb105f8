"""An engine for Baton: a Markov chain over bytes, which babbles in the manner of its prompt.

    baton scheduler &
    python examples/engine.py &
    baton generate --temperature 1 "The baton "

The SDK does the rest: joining, reconnecting, grants, stop tokens, reports, drains and traces.
"""

import asyncio
import os
import random
from collections import Counter

from baton.v1 import worker_pb2 as pb
from baton.worker import Commit, Engine, Sequence, Work, serve

TRAINING = (
    b"The baton goes from hand to hand. The runner who has it runs, and the others wait. "
    b"The runner who waits is ready, and the race goes on to the end.\n"
)
END = ord("\n")
ORDER = 4  # the most bytes that it looks back


class Babbler(Engine):
    tokenizer = pb.Tokenizer()  # an empty one says that tokens are the bytes of UTF-8

    def __init__(self) -> None:
        # What each sequence has read. A real engine keeps its KV here.
        self.device: dict[Sequence, bytearray] = {}
        self.host: dict[Sequence, bytearray] = {}

    def describe(self) -> pb.Hello:
        return pb.Hello(
            model=pb.ModelInfo(
                name="babbler",
                weights="babbler-1",
                context_tokens=4096,
                vocab_size=256,
                eos_token_ids=[END],
                block_tokens=16,
                kv_bytes_per_token=1,
            ),
            budgets=pb.Budgets(
                kv_blocks=4096, max_sequences=64, batch_tokens=512, host_blocks=4096
            ),
            abilities=pb.Abilities(chunk=True, pause=True),
        )

    def place(self, sequence: Sequence) -> None:
        self.device[sequence] = bytearray()

    def release(self, sequence: Sequence) -> None:
        self.device.pop(sequence, None)
        self.host.pop(sequence, None)

    def step(self, work: list[Work]) -> list[int]:
        for item in work:  # by position, so that a step is safe to repeat
            tokens = item.sequence.token_ids[item.start : item.end]
            self.device[item.sequence][item.start :] = tokens
        return [self.sample(item.sequence) for item in work if item.samples]

    def sample(self, sequence: Sequence) -> int:
        read, sampling = bytes(self.device[sequence]), sequence.place.sampling
        counts = followers(TRAINING + read)
        if sampling.temperature == 0:
            return counts.most_common(1)[0][0]
        # Keyed by seed and position, so that a preempted answer goes on as it would have.
        rng = random.Random(f"{sampling.seed}:{len(read)}")
        most = max(counts.values())
        weights = [(count / most) ** (1 / sampling.temperature) for count in counts.values()]
        return rng.choices(list(counts), weights)[0]

    # These run beside the steps, so they change memory only through `commit`.
    async def swap_out(self, sequence: Sequence, commit: Commit) -> int:
        await commit(lambda: self.host.update({sequence: self.device.pop(sequence)}))
        return sequence.computed

    async def swap_in(self, sequence: Sequence, commit: Commit) -> int:
        await commit(lambda: self.device.update({sequence: self.host.pop(sequence)}))
        return sequence.computed


def followers(text: bytes) -> Counter[int]:
    """The bytes that have followed the longest ending of the text that has been seen before."""
    for size in range(ORDER, 0, -1):
        ending = text[-size:]
        found = [text[at] for at in range(size, len(text)) if text.endswith(ending, 0, at)]
        if found:
            return Counter(found)
    return Counter(TRAINING)


if __name__ == "__main__":
    asyncio.run(serve(Babbler, os.environ.get("BATON_SCHEDULER", "127.0.0.1:50051")))
