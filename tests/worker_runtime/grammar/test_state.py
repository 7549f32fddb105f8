"""A lexer's limit counts what an answer needs, and not what was done with it before."""

import pytest
from llguidance import LLParserLimits

from baton.v1.common_pb2 import Grammar
from baton.worker import InvalidRequest, Sequence
from tests.support.fakes.worker_script import place
from worker_runtime.grammar import matchers
from worker_runtime.grammar.state import GrammarState
from worker_runtime.grammar.vocabulary import byte_vocabulary

STATES = 300


@pytest.fixture
def cache(monkeypatch):
    monkeypatch.setattr(matchers, "_LIMITS", LLParserLimits(max_lexer_states=STATES))
    return matchers.MatcherCache(byte_vocabulary(257, [256]))


def write(cache, regex, answer):
    """Makes the mask for each token, and returns the error that stopped it."""
    sequence = Sequence(place(1, [0], 999, grammar=Grammar(regex=regex)).place, 1000)
    state = GrammarState(sequence, cache, bytes, timeout_s=60)
    for token_id in answer:
        state.work()
        if state.error:
            return state.error
        mask = state.wait_for_mask(len(sequence.token_ids), 0)
        assert int.from_bytes(mask, "little") >> token_id & 1
        sequence.append(token_id)
    state.give_back()
    return None


def test_an_answer_does_not_fail_for_the_states_that_earlier_answers_left(cache):
    for letter in b"ab":
        assert write(cache, "a[ac]{200}|b[bd]{200}", [letter] * 200) is None


def test_an_answer_does_not_fail_for_the_states_of_tokens_that_it_did_not_take(cache):
    assert write(cache, ".{0,80}", b"a" * 80) is None


def test_an_answer_that_needs_too_many_states_fails_by_name(cache):
    error = write(cache, "[ab]{900}", b"a" * 900)
    assert isinstance(error, InvalidRequest) and f">= {STATES}" in str(error)
