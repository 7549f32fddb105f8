"""The client's rules of time, on a clock that the test holds."""

import pytest
from grpc import StatusCode

from baton.client import BatonError
from baton.client.multiplexer import Multiplexer
from baton.client.request import build_start
from baton.client.state import RequestState
from baton.v1 import scheduler_pb2 as pb

LOST = BatonError(StatusCode.UNAVAILABLE, "lost")


@pytest.fixture
def multiplexer():
    return Multiplexer(credit_tokens=8, connect_timeout_s=1, resume_timeout_s=10, wake=lambda: None)


def submit(multiplexer, prompt="a", **options):
    state = RequestState(build_start(prompt, options), 0, lambda: None)
    multiplexer.submit(state)
    return state


def accept(multiplexer, now_s, token_ids=()):
    (start,) = multiplexer.commands(now_s).starts
    response = pb.GenerateManyResponse(
        accepted=[pb.Accepted(handle=start.handle)],
        handles=[start.handle],
        token_counts=[len(token_ids)],
        token_ids=token_ids,
        texts=[""],
    )
    multiplexer.receive(response, now_s)
    return start.handle


def test_calls_are_retried_ever_more_slowly_up_to_a_second(multiplexer):
    submit(multiplexer)
    accept(multiplexer, 0)
    waits = []
    for _ in range(8):
        multiplexer.call_ended(LOST, 0)
        waits.append(multiplexer.connect_in_s(0))
    assert 0.025 <= waits[0] <= 0.05
    assert waits[:5] == sorted(waits[:5])
    assert 0.5 <= waits[-1] <= 1


def test_time_spent_queued_at_a_scheduler_does_not_count_against_resuming(multiplexer):
    state = submit(multiplexer)
    accept(multiplexer, 0)
    multiplexer.call_ended(LOST, 100)
    accept(multiplexer, 106)
    multiplexer.call_ended(LOST, 500)
    multiplexer.call_ended(LOST, 503)
    assert state.outcome is None
    multiplexer.call_ended(LOST, 505)  # 6 s and 5 s, with no token between them
    assert state.outcome.code is StatusCode.UNAVAILABLE


def test_each_new_token_renews_the_time_for_resuming(multiplexer):
    state = submit(multiplexer)
    for round in range(5):
        accept(multiplexer, 9 * round, [round])
        multiplexer.call_ended(LOST, 9 * round)
    assert (state.outcome, state.token_ids) == (None, [0, 1, 2, 3, 4])


def test_a_retry_hint_delays_only_its_own_request(multiplexer):
    submit(multiplexer, "hinted")
    ended = pb.Ended(handle=accept(multiplexer, 0), code=14, retry_after_ms=3000)
    multiplexer.receive(pb.GenerateManyResponse(ended=[ended]), 0)
    submit(multiplexer, "new")
    assert [start.request.prompt for start in multiplexer.commands(1).starts] == ["new"]
    assert multiplexer.commands(1) is None
    assert 2 < multiplexer.retry_in_s(1) <= 2.05
    assert [start.request.prompt for start in multiplexer.commands(3.05).starts] == ["hinted"]


def refuse(multiplexer, now_s):
    (start,) = multiplexer.commands(now_s).starts
    ended = pb.Ended(handle=start.handle, code=8, retry_after_ms=1000)
    multiplexer.receive(pb.GenerateManyResponse(ended=[ended]), now_s)
    return start


def test_a_resume_that_meets_a_full_queue_is_retried_until_the_time_for_resuming_is_up(multiplexer):
    state = submit(multiplexer)
    accept(multiplexer, 0, [7])
    multiplexer.call_ended(LOST, 0)
    refuse(multiplexer, 1)
    assert (state.outcome, multiplexer.commands(1.9)) == (None, None)
    assert refuse(multiplexer, 3).request.resume.token_ids == [7]
    assert state.outcome is None
    refuse(multiplexer, 10)
    assert state.outcome.code is StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.parametrize("lost_on_the_way", [False, True])
def test_a_request_that_was_never_accepted_fails_at_a_full_queue(multiplexer, lost_on_the_way):
    state = submit(multiplexer)
    if lost_on_the_way:
        multiplexer.commands(0)
        multiplexer.call_ended(LOST, 0)
    refuse(multiplexer, 0.5)
    assert state.outcome.code is StatusCode.RESOURCE_EXHAUSTED


def test_tokens_from_before_a_resume_earn_no_credit_after_it(multiplexer):
    state = submit(multiplexer)
    accept(multiplexer, 0, [1] * 8)
    multiplexer.call_ended(LOST, 0)
    handle = accept(multiplexer, 1, [2] * 5)
    assert len(multiplexer.take(state).token_ids) == 13
    assert list(multiplexer.commands(1).credits) == [pb.Credit(handle=handle, tokens=5)]


def test_a_request_cancelled_while_no_scheduler_has_it_is_never_sent(multiplexer):
    state = submit(multiplexer)
    accept(multiplexer, 0)
    multiplexer.call_ended(LOST, 0)
    multiplexer.cancel(state)
    assert multiplexer.commands(5) is None


def test_a_cancel_is_sent_before_a_request_that_reuses_its_id(multiplexer):
    state = submit(multiplexer, request_id="same")
    handle = accept(multiplexer, 0)
    multiplexer.cancel(state)
    submit(multiplexer, request_id="same")
    assert multiplexer.commands(0) == pb.GenerateManyRequest(cancels=[handle])
    assert len(multiplexer.commands(0).starts) == 1


def test_large_requests_are_spread_over_messages(multiplexer):
    exchanges = [submit(multiplexer, "x" * 400_000) for _ in range(5)]
    assert [len(multiplexer.commands(0).starts) for _ in range(3)] == [2, 2, 1]
    assert [state.handle for state in exchanges] == [1, 2, 3, 4, 5]


def test_the_choices_of_a_group_go_in_one_message_though_it_is_large(multiplexer):
    for group in "aab":
        submit(multiplexer, "x" * 600_000, choice=pb.Choice(group=group))
    assert [len(multiplexer.commands(0).starts) for _ in range(2)] == [2, 1]
