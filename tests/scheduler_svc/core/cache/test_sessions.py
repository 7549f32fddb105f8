import gc
from array import array
from random import Random

import pytest

from scheduler_svc.core.cache.eviction import cuts
from scheduler_svc.core.cache.return_times import ReturnTimes
from scheduler_svc.core.cache.session_table import Sessions
from scheduler_svc.core.cache.sessions import Session


def prompt(*parts):
    """Each part is a name and a number of blocks. Hashes are chained."""
    hashes, last = array("Q"), 0
    for name, blocks in parts:
        for block in range(blocks):
            hashes.append(last := hash((last, name, block)) % 2**64)
    return hashes


def turn(sessions, name, hashes, at_s=0.0):
    begun = sessions.begin_turn(name, hashes, at_s)
    sessions.end_turn(begun, at_s)
    return begun.session


def test_a_conversation_with_no_id_is_known_by_its_prefix_and_not_by_a_system_prompt():
    sessions = Sessions(100, lambda session: None)
    first = turn(sessions, ("t", ""), prompt((0, 1000), (1, 200)))
    assert turn(sessions, ("t", ""), prompt((0, 1000), (1, 200), (2, 30))) is first
    assert turn(sessions, ("t", ""), prompt((0, 1000), (1, 195), (3, 50))) is first
    assert turn(sessions, ("t", ""), prompt((0, 1000), (4, 200))) is not first
    assert turn(sessions, ("u", ""), prompt((0, 1000), (1, 195), (3, 60))) is not first
    short = [turn(sessions, ("t", ""), prompt((5, 200), (n, 20))) for n in range(3)]
    assert len(set(short)) == 3


def test_lone_requests_do_not_push_out_a_conversation():
    sessions = Sessions(4, lambda session: None)
    named = turn(sessions, ("t", "s"), prompt((0, 16)))
    for number in range(1, 10):
        turn(sessions, ("t", ""), prompt((number, 16)))
    assert not named.ended


def test_a_sub_agent_does_not_take_the_place_of_its_agent_and_ends_with_it():
    forgotten = []
    sessions = Sessions(100, forgotten.append)
    agent = turn(sessions, ("t", "s"), prompt((0, 10), (1, 200)))
    helper = turn(sessions, ("t", "s"), prompt((0, 10), (2, 40)))
    assert turn(sessions, ("t", "s"), prompt((0, 10), (1, 220))) is agent is not helper
    sessions.end(("other", "s"))
    assert not forgotten
    sessions.end(("t", "s"))
    assert (set(forgotten), len(sessions)) == ({agent, helper}, 0)


def test_an_id_follows_an_edited_prompt():
    sessions, name = Sessions(100, lambda session: None), ("t", "s")
    first = turn(sessions, name, prompt((0, 100), (1, 20)))
    for number in range(2, 6):
        assert turn(sessions, name, prompt((0, 100), (number, 20 + number))) is first


def test_edits_are_still_followed_after_a_sub_agent_that_looked_like_one():
    sessions, name = Sessions(100, lambda session: None), ("t", "s")
    for line, blocks in ((1, 40), (2, 40), (1, 60)):
        agent = turn(sessions, name, prompt((0, 400), (line, blocks)))
    for number in range(10, 30):
        assert turn(sessions, name, prompt((0, 400), (1, 20 * number), (number, 10))) is agent


@pytest.mark.parametrize("other", [("t", "s"), ("another", "")])
def test_the_same_prompt_under_another_name_leaves_a_session_as_it_was(other):
    sessions, name = Sessions(100, lambda session: None), ("t", "")
    first = turn(sessions, name, prompt((0, 40)))
    assert turn(sessions, other, prompt((0, 40))) is not first
    assert turn(sessions, name, prompt((0, 50))) is first


def test_side_requests_do_not_end_an_agents_line_and_only_a_few_are_expected_back():
    forgotten, name = [], ("t", "s")
    sessions = Sessions(100, forgotten.append)
    agent = turn(sessions, name, prompt((0, 200)))
    sides = [turn(sessions, name, prompt((number, 6))) for number in range(1, 21)]
    assert turn(sessions, name, prompt((0, 220))) is agent and not forgotten
    assert [side.proven for side in sides] == [True] * 7 + [False] * 13


@pytest.mark.parametrize("system_blocks", [8, 400])
def test_conversations_that_share_an_id_are_told_apart_and_end_together(system_blocks):
    sessions, name = Sessions(100, lambda session: None), ("t", "app")
    _, second, third = (
        [turn(sessions, name, prompt((0, system_blocks), (n, blocks))) for n in range(1, 31)]
        for blocks in (40, 60, 80)
    )
    assert second == third and len(set(third)) == 30
    sessions.end(name)
    assert len(sessions) == 0


def test_endless_edits_take_bounded_memory():
    sessions = Sessions(10, lambda session: None)
    for number in range(1, 50):
        turn(sessions, ("t", "s"), prompt((0, 32), (number, 8)))
    assert (len(sessions), len(sessions._index._edited)) == (1, 10)


def test_a_tenant_with_endless_ids_pushes_out_only_its_own_and_leaves_nothing_behind():
    sessions, hashes = Sessions(50, lambda session: None), prompt((0, 16))
    quiet = turn(sessions, ("quiet", "s"), hashes)
    for number in range(3000):
        turn(sessions, ("noisy", str(number)), hashes)
        turn(sessions, ("noisy", ""), prompt((number, 8)))
    assert len(sessions) == 50 and not quiet.ended
    gc.collect()
    assert sum(isinstance(o, Session) and o.tenant == "noisy" for o in gc.get_objects()) == 49


def learnt(gaps_s):
    times, now_s = ReturnTimes(), 0.0
    for gap_s in gaps_s:
        times.begin_pause(now_s).length_s = gap_s
        now_s += 1
    return times, now_s + 1000


def test_with_nothing_learnt_the_longest_idle_is_wanted_last():
    waits_s = [ReturnTimes().wanted_in_s(idle_s, 0) for idle_s in (1, 30, 300, 3000)]
    assert waits_s == sorted(set(waits_s))


def test_sessions_that_poll_are_kept_when_their_time_is_near():
    random = Random(0)
    times, now_s = learnt(random.uniform(115, 125) for _ in range(300))
    soon, later, overdue = (times.wanted_in_s(idle_s, now_s) for idle_s in (110, 5, 400))
    assert soon < later < overdue


@pytest.mark.parametrize(("every", "rare"), [(10, False), (400, True)])
def test_lone_requests_are_saved_only_while_some_come_back(every, rare):
    times, now_s = learnt(20 if n % every == 0 else float("inf") for n in range(400))
    assert times.are_rare(now_s) is rare


def test_every_session_loses_what_it_could_compute_in_time_before_any_loses_more():
    def cuts_of(blocks):
        session = Session("t", "s", 0.0, ReturnTimes(), ttft_slo_ms=1000, blocks=blocks)
        return cuts(session, blocks, lambda first, stop: stop - first, 10.0)

    order = sorted(cuts_of(1000) + cuts_of(2000) + cuts_of(200), key=lambda cut: cut.rank)
    assert [cut.kept_blocks for cut in reversed(order)] == [1700, 700, 0, 0, 0]
    assert [cut.session.blocks for cut in order[:2]] == [1000, 2000]
