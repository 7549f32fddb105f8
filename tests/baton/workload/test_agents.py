from itertools import groupby, islice, pairwise
from statistics import mean

import pytest

from baton.workload.agents import Agents, AgentSettings
from baton.workload.live.prompts import Prompts
from baton.workload.script import with_think_times


def sessions_of(rows):
    ordered = sorted(rows, key=lambda row: row.session_id)
    return [list(turns) for _, turns in groupby(ordered, lambda row: row.session_id)]


@pytest.mark.parametrize("context_tokens", [256, 3000, 131_072])
def test_each_prompt_holds_the_last_answer_and_fits_the_context(context_tokens):
    rows = Agents(AgentSettings(), context_tokens).rows(6, 10_000)
    assert all(r.input_length + r.max_tokens <= context_tokens for r in rows)
    assert all(1 <= row.output_length <= row.max_tokens for row in rows)
    assert 0.45 < mean(row.input_length for row in rows) / context_tokens < 0.7
    sessions = sessions_of(rows)
    assert 20 < len(rows) / len(sessions) < 60
    for one, following in (pair for turns in sessions for pair in pairwise(turns)):
        said = one.input_length + one.output_length
        assert said < following.input_length
        assert said <= len(one.hash_ids) * one.hash_block_tokens
        assert following.hash_ids[: len(one.hash_ids)] == one.hash_ids


def test_sessions_share_the_system_prompt_and_nothing_else():
    sessions = sessions_of(Agents(AgentSettings(), 8192).rows(3, 5000))
    prompts = [tuple(Prompts(50_000, 0).make(0, turns[0])) for turns in sessions]
    assert len({prompt[:512] for prompt in prompts}) == 1
    assert len({prompt[512:516] for prompt in prompts}) == len(sessions) > 3


def test_an_agent_is_the_same_in_both_loops_and_among_any_number():
    agents = Agents(AgentSettings(), 4096, seed=3, start_within_s=10)
    alone = agents.rows(1, 3000)
    assert set(alone) < set(agents.rows(3, 3000))
    assert alone == [turn.row for turn in islice(agents.callers(2)[0], len(alone))]
    assert alone != Agents(AgentSettings(), 4096, seed=4, start_within_s=10).rows(1, 3000)


def test_timestamps_leave_each_turn_its_targets_and_then_the_think_time():
    turns = max(sessions_of(Agents(AgentSettings(), 4096).rows(1, 3000)), key=len)
    derived = with_think_times([row._replace(think_ms=None) for row in turns])
    assert [r.think_ms for r in derived[1:]] == pytest.approx([r.think_ms for r in turns[1:]])


def test_only_the_last_turn_ends_a_session_and_only_if_asked():
    assert not any(row.ends_session for row in Agents(AgentSettings(), 4096).rows(1, 9000))
    rows = Agents(AgentSettings(end_sessions=True), 4096).rows(1, 9000)
    changes = [one.session_id != following.session_id for one, following in pairwise(rows)]
    assert any(changes) and [row.ends_session for row in rows[:-1]] == changes
