"""A worker that breaks the protocol is named for it, and harms nobody."""

import pytest

from baton.costs import StepShape
from scheduler_svc.core.messages import (
    BatchDone,
    ProtocolViolation,
    Report,
    Step,
    Update,
    UpdateKind,
)
from tests.support.scenario import Stage


def update(kind):
    return lambda attempt: Report(updates=[Update(attempt, kind)])


@pytest.mark.parametrize(
    ("state", "report", "message"),
    [
        ("decoding", lambda a: Report(attempts=[a + 99], token_ids=[1]), "never placed here"),
        ("decoding", lambda a: Report(attempts=[a], token_ids=[]), "1 attempts and 0 token_ids"),
        ("decoding", lambda a: Report(attempts=[a, a], token_ids=[1, 2]), "two tokens"),
        ("decoding", lambda a: Report(batch=BatchDone([], [])), "none was ordered"),
        ("decoding", update(UpdateKind.FINISHED), "no last token"),
        ("decoding", update(UpdateKind.PAUSED), "paused, unasked"),
        ("decoding", update(UpdateKind.PULL_FAILED), "pull_failed, unasked"),
        ("transferring", lambda a: Report(attempts=[a], token_ids=[1]), "is not running"),
        ("prefilling", lambda a: Report(attempts=[a], token_ids=[1]), "before its last chunk"),
        ("prefilling", lambda a: Report(batch=BatchDone([], [])), "another count"),
        ("prefilling", lambda a: Report(batch=BatchDone([16], [17])), "more fresh tokens"),
    ],
)
def test_a_violation_is_named_and_the_request_finishes_elsewhere(state, report, message):
    stage = Stage()
    stage.play(["worker p0 prefill", "worker d0 decode", "submit a answer=50", f"run a={state}"])
    core = stage.sim.core
    attempt = core.requests(1)[0].attempt
    with pytest.raises(ProtocolViolation, match=message):
        core.report(attempt.worker, report(attempt.id), stage.sim.clock.now_s)
    commands = [f"crash {attempt.worker.name}", "worker m1 mixed", "run"]
    assert stage.play(commands) == ["end a finished tokens=50"]


def test_steps_that_do_nothing_are_no_progress():
    stage = Stage()
    stage.play(["settings stall_timeout_s=0.2", "worker m0 mixed", "submit a answer=50"])
    stage.play(["run a=decoding", "freeze m0"])
    (worker,) = stage.sim.core.workers
    for _ in range(40):
        stage.sim.notify(stage.sim.core.report, worker, Report(Step(StepShape(decodes=1), 10)))
        stage.play(["run ms=10"])
    assert worker.health == "stalled"


def test_tokens_are_taken_up_to_the_grant_and_no_further():
    stage = Stage()
    stage.play(["worker m0 mixed", "submit a answer=500", "run a=decoding"])
    core = stage.sim.core
    (worker,), (request,) = core.workers, core.requests(1)
    report = Report(attempts=[request.attempt.id], token_ids=[1])
    while request.length <= request.attempt.granted:
        core.report(worker, report, 1.0)
    with pytest.raises(ProtocolViolation, match="past its grant"):
        core.report(worker, report, 1.0)
    assert request.length == request.attempt.granted + 1
