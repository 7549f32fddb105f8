"""The client's rules of time, on a clock that the test holds."""

import pytest
from grpc import StatusCode

from baton.client import BatonError
from baton.client.exchange import Exchange
from baton.client.request import build_start
from baton.client.session import Session
from baton.v1 import scheduler_pb2 as pb

LOST = BatonError(StatusCode.UNAVAILABLE, "lost")


@pytest.fixture
def session():
    return Session(credit_tokens=8, connect_timeout_s=1, resume_timeout_s=10, wake=lambda: None)


def submit(session, prompt="a", **options):
    exchange = Exchange(build_start(prompt, options), 0, lambda: None)
    session.submit(exchange)
    return exchange


def accept(session, now_s, token_ids=()):
    (start,) = session.commands(now_s).starts
    response = pb.GenerateManyResponse(
        accepted=[pb.Accepted(handle=start.handle)],
        handles=[start.handle],
        token_counts=[len(token_ids)],
        token_ids=token_ids,
        texts=[""],
    )
    session.receive(response, now_s)
    return start.handle


def test_calls_are_retried_ever_more_slowly_up_to_a_second(session):
    submit(session)
    accept(session, 0)
    waits = []
    for _ in range(8):
        session.call_ended(LOST, 0)
        waits.append(session.dial_in_s(0))
    assert 0.025 <= waits[0] <= 0.05
    assert waits[:5] == sorted(waits[:5])
    assert 0.5 <= waits[-1] <= 1


def test_time_spent_queued_at_a_scheduler_does_not_count_against_resuming(session):
    exchange = submit(session)
    accept(session, 0)
    session.call_ended(LOST, 100)
    accept(session, 106)
    session.call_ended(LOST, 500)
    session.call_ended(LOST, 503)
    assert exchange.outcome is None
    session.call_ended(LOST, 505)  # 6 s and 5 s, with no token between them
    assert exchange.outcome.code is StatusCode.UNAVAILABLE


def test_each_new_token_renews_the_time_for_resuming(session):
    exchange = submit(session)
    for round in range(5):
        accept(session, 9 * round, [round])
        session.call_ended(LOST, 9 * round)
    assert (exchange.outcome, exchange.token_ids) == (None, [0, 1, 2, 3, 4])


def test_a_retry_hint_delays_only_its_own_request(session):
    submit(session, "hinted")
    ended = pb.Ended(handle=accept(session, 0), code=14, retry_after_ms=3000)
    session.receive(pb.GenerateManyResponse(ended=[ended]), 0)
    submit(session, "new")
    assert [start.request.prompt for start in session.commands(1).starts] == ["new"]
    assert session.commands(1) is None
    assert 2 < session.retry_in_s(1) <= 2.05
    assert [start.request.prompt for start in session.commands(3.05).starts] == ["hinted"]


def refuse(session, now_s):
    (start,) = session.commands(now_s).starts
    ended = pb.Ended(handle=start.handle, code=8, retry_after_ms=1000)
    session.receive(pb.GenerateManyResponse(ended=[ended]), now_s)
    return start


def test_a_resume_that_meets_a_full_queue_is_retried_until_the_time_for_resuming_is_up(session):
    exchange = submit(session)
    accept(session, 0, [7])
    session.call_ended(LOST, 0)
    refuse(session, 1)
    assert (exchange.outcome, session.commands(1.9)) == (None, None)
    assert refuse(session, 3).request.resume.token_ids == [7]
    assert exchange.outcome is None
    refuse(session, 10)
    assert exchange.outcome.code is StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.parametrize("lost_on_the_way", [False, True])
def test_a_request_that_was_never_accepted_fails_at_a_full_queue(session, lost_on_the_way):
    exchange = submit(session)
    if lost_on_the_way:
        session.commands(0)
        session.call_ended(LOST, 0)
    refuse(session, 0.5)
    assert exchange.outcome.code is StatusCode.RESOURCE_EXHAUSTED


def test_tokens_from_before_a_resume_earn_no_credit_after_it(session):
    exchange = submit(session)
    accept(session, 0, [1] * 8)
    session.call_ended(LOST, 0)
    handle = accept(session, 1, [2] * 5)
    assert len(session.take(exchange).token_ids) == 13
    assert list(session.commands(1).credits) == [pb.Credit(handle=handle, tokens=5)]


def test_a_request_cancelled_while_no_scheduler_has_it_is_never_sent(session):
    exchange = submit(session)
    accept(session, 0)
    session.call_ended(LOST, 0)
    session.cancel(exchange)
    assert session.commands(5) is None


def test_a_cancel_is_sent_before_a_request_that_reuses_its_id(session):
    exchange = submit(session, request_id="same")
    handle = accept(session, 0)
    session.cancel(exchange)
    submit(session, request_id="same")
    assert session.commands(0) == pb.GenerateManyRequest(cancels=[handle])
    assert len(session.commands(0).starts) == 1


def test_large_requests_are_spread_over_messages(session):
    exchanges = [submit(session, "x" * 400_000) for _ in range(5)]
    assert [len(session.commands(0).starts) for _ in range(3)] == [2, 2, 1]
    assert [exchange.handle for exchange in exchanges] == [1, 2, 3, 4, 5]
