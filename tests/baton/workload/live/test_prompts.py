from array import array
from itertools import takewhile
from operator import eq

import pytest

from baton.workload.live.prompts import Prompts, Transcript
from baton.workload.rows import TraceRow

VOCAB_SIZE = 50_000


def prompt(index, length, hash_ids=(), seed=0):
    return Prompts(VOCAB_SIZE, seed).make(index, TraceRow(0, length, 1, hash_ids))


def shared(one, other):
    return sum(takewhile(bool, map(eq, one, other)))


def test_a_prompt_has_its_length_and_stays_in_the_vocabulary():
    for length, hash_ids in [(1, ()), (700, (1,)), (700, (1, 2, 3))]:
        token_ids = prompt(0, length, hash_ids)
        assert len(token_ids) == length
        assert min(token_ids) >= 0 and max(token_ids) < VOCAB_SIZE


def test_prompts_share_exactly_their_equal_leading_hash_ids():
    first = prompt(0, 1500, (1, 2, 3))
    assert shared(first, prompt(1, 1500, (1, 2, 4))) == 1024
    assert shared(first, prompt(1, 1500, (1,))) == 512
    assert shared(first, prompt(1, 600, (1, 2))) == 600
    assert shared(first, prompt(1, 1500, (9, 2, 3))) == 0
    assert shared(prompt(0, 99), prompt(1, 99)) == 0


def test_only_an_equal_seed_repeats_a_prompt():
    assert prompt(0, 600, (1,), seed=5) == prompt(0, 600, (1,), seed=5)
    assert shared(prompt(0, 600, (1,), seed=5), prompt(0, 600, (1,), seed=6)) == 0


def test_a_hash_id_stands_for_as_many_tokens_as_its_row_says():
    rows = [TraceRow(0, 64, 1, (1, 2, last, 9), hash_block_tokens=16) for last in (3, 4)]
    one, other = (Prompts(50_000, 0).make(index, row) for index, row in enumerate(rows))
    assert one[:32] == other[:32] and one[32] != other[32]


@pytest.mark.parametrize(
    ("hash_ids", "length", "carried"),
    [((1, 2, 3, 4), 16, 10), ((1, 2, 9, 4), 16, 8), ((1, 2), 5, 5), ((9, 2, 3), 12, 0), ((), 9, 0)],
)
def test_a_turn_gets_the_real_tokens_of_the_ids_that_it_shares(hash_ids, length, carried):
    before = Transcript(TraceRow(0, 7, 3, (1, 2, 3), hash_block_tokens=4), array("i", [1] * 10))
    prompt = [0] * length
    before.carry_into(prompt, TraceRow(0, length, 1, hash_ids, hash_block_tokens=4))
    assert prompt == [1] * carried + [0] * (length - carried)
