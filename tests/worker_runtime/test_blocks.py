"""The block manager, against a plain model of what each block really contains."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from baton.worker import SequenceError
from worker_runtime.blocks import BlockManager

BLOCKS, SIZE = 7, 2


def test_tails_are_evicted_before_heads_and_old_prompts_before_new():
    manager = BlockManager(5, SIZE)
    for hashes in ([1, 2, 3], [4, 5]):
        table = manager.open(hashes)
        manager.mark_written(table, len(hashes) * SIZE)
        manager.close(table)
    assert manager.cached_hashes() == [3, 2, 1, 5, 4]
    manager.open([6, 3])  # its miss must not evict its hit
    assert manager.cached_hashes() == [1, 5, 4]


def test_only_fully_written_blocks_stay_cached():
    manager = BlockManager(5, SIZE)
    table = manager.open([1, 2, 3])
    manager.mark_written(table, SIZE + 1)
    manager.close(table)
    assert (manager.cached_hashes(), manager.available) == ([1], 5)


def test_a_table_that_does_not_fit_takes_nothing():
    manager = BlockManager(2, SIZE)
    with pytest.raises(SequenceError, match="needs 3 more blocks, and 2 of 2"):
        manager.open([1, 2, 3])
    assert manager.available == 2


class Sequences(RuleBasedStateMachine):
    """A token's KV is the prefix that ends with it. Prompts of two letters share a lot."""

    def __init__(self):
        super().__init__()
        self.manager = BlockManager(BLOCKS, SIZE)
        self.memory = [[None] * SIZE for _ in range(BLOCKS)]
        self.live = []

    def charged(self, prompts):
        """As the scheduler counts: each hash once, and the rest of each prompt."""
        hashes = {digest for prompt in prompts for digest in self.hashes(prompt)}
        return len(hashes) + len(prompts)

    @staticmethod
    def hashes(prompt):
        return [int("1" + prompt[:end], 2) for end in range(SIZE, len(prompt), SIZE)]

    @rule(prompt=st.text("01", min_size=1, max_size=7))
    def place(self, prompt):
        if self.charged([prompt, *(p for p, _ in self.live)]) <= BLOCKS:
            self.live.append((prompt, self.manager.open(self.hashes(prompt))))

    @precondition(lambda self: self.live)
    @rule(pick=st.integers(0, 9), tokens=st.integers(1, 7), copied=st.booleans())
    def compute_or_copy(self, pick, tokens, copied):
        prompt, table = self.live[pick % len(self.live)]
        start = self.manager.count_computed(table)
        end = min(start + tokens, len(prompt))
        if copied:
            for index, block in enumerate(self.manager.target_blocks(table, 0, end)):
                if block is not None:
                    positions = range(index * SIZE, (index + 1) * SIZE)
                    self.memory[block] = [prompt[: p + 1] if p < end else None for p in positions]
        else:
            self.manager.grow(table, end)
            for position in range(start, end):
                self.memory[table.blocks[position // SIZE]][position % SIZE] = prompt[
                    : position + 1
                ]
        self.manager.mark_written(table, end)

    @precondition(lambda self: self.live)
    @rule(pick=st.integers(0, 9))
    def release(self, pick):
        self.manager.close(self.live.pop(pick % len(self.live))[1])

    @invariant()
    def every_sequence_reads_its_own_kv(self):
        for prompt, table in self.live:
            tokens = self.manager.count_computed(table)
            kv = [entry for block in table.blocks for entry in self.memory[block]]
            assert kv[:tokens] == [prompt[: position + 1] for position in range(tokens)]

    @invariant()
    def every_block_is_counted_once_and_within_the_charge(self):
        held = {block for _, table in self.live for block in table.blocks}
        assert len(held) + self.manager.available == BLOCKS
        assert len(held) <= self.charged([prompt for prompt, _ in self.live])


TestSequences = Sequences.TestCase
TestSequences.settings = settings(derandomize=True, max_examples=60, deadline=None, database=None)
