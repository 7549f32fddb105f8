"""Which session the scheduler is told that a request is a turn of."""

import pytest

from baton.gateway.http.sessions import SESSION_HEADERS, read_session
from baton.net.protocol import is_name, usable_id
from baton.v1.worker_pb2 import Tokenizer
from scheduler_svc.server.observability.observer import StatsObserver
from scheduler_svc.server.rpc.scheduler_service import SchedulerService
from tests.support.rigs.cells_rig import address, cells
from tests.support.rigs.gateway_rig import CHAT, HI, TEXT, gateway
from tests.support.rigs.secured import ACME, KEYS, configured

IN_ORDER = (
    *("x-baton-session-id", "session_id", "x-dynamo-session-id", "x-claude-code-session-id"),
    *("thread-id", "session-id", "x-session-id", "prompt_cache_key"),
)
BODIES = {
    CHAT: {"messages": HI, "max_tokens": 1},
    TEXT: {"prompt": "hi", "max_tokens": 1},
    "/v1/messages": {"messages": HI, "max_tokens": 1},
    "/v1/responses": {"input": "hi", "max_output_tokens": 16, "store": False},
}


@pytest.fixture
def sent(monkeypatch):
    """The session of each request that has ended in a scheduler."""
    sessions, ended = [], StatsObserver.ended

    def noted(self, request, *more):
        sessions.append((request.params.session_id, request.params.ends_session))
        ended(self, request, *more)

    monkeypatch.setattr(StatsObserver, "ended", noted)
    return sessions


@pytest.fixture
async def caller():
    async with cells(1) as (rig,), gateway(address(rig)) as caller:
        await rig.worker(tokenizer=Tokenizer(chat_template="{{ messages[0].content }}"))
        yield caller


async def test_the_first_name_that_is_given_counts_on_every_api(caller, sent):
    for path, body in BODIES.items():
        for at, name in enumerate(IN_ORDER):
            headers = {each.title(): each for each in IN_ORDER[at:] if "-" in each}
            fields = {each: each for each in IN_ORDER[at:] if "_" in each}
            assert (await caller.post(path, body | fields, headers)).status == 200
            assert sent.pop() == (name, False)
        assert (await caller.post(path, body)).status == 200 and sent.pop() == ("", False)


def test_a_subagent_of_claude_code_has_a_session_of_its_own():
    parent = {"x-claude-code-session-id": "s"}
    assert read_session({}, parent).id == "s"
    assert read_session({}, parent | {"x-claude-code-agent-id": "a"}).id == "s:a"


async def test_no_id_fails_a_request(caller, sent):
    odd = ["x" * 257, "x" * 258, "line\nbreak", "\ud800", "\0", 7]
    for value in [*odd, "x" * 257]:
        assert (await caller.post(TEXT, BODIES[TEXT] | {"prompt_cache_key": value})).status == 200
    ids = [session_id for session_id, _ in sent]
    assert len(set(ids)) == len(odd) and ids[0] == ids[-1] and all(map(is_name, ids))
    for value in ({"a": 1}, [], True, 1.5, None):
        got = await caller.post(TEXT, BODIES[TEXT] | {"session_id": value, "ends_session": "?"})
        assert got.status == 200 and sent.pop() == ("", False)
    got = await caller.post(TEXT, BODIES[TEXT], dict.fromkeys(SESSION_HEADERS, "é\t" + "x" * 500))
    assert got.status == 200 and sent.pop() == (usable_id("é\t" + "x" * 500), False)


async def test_a_turn_can_say_that_it_is_the_last(caller, sent):
    for fields, headers, ends in [
        ({"ends_session": True}, {}, True),
        ({}, {"X-Baton-Session-Final": "true"}, True),
        ({}, {"X-Dynamo-Session-Final": "True"}, True),
        ({}, {"X-Dynamo-Session-Final": "false"}, False),
    ]:
        await caller.post(CHAT, BODIES[CHAT] | fields | {"session_id": "s"}, headers)
        assert sent.pop() == ("s", ends)


@pytest.fixture
def ends(monkeypatch):
    calls, end = [], SchedulerService.EndSession

    async def noted(self, request, context):
        response = await end(self, request, context)
        calls.append((request.tenant, request.session_id))
        return response

    monkeypatch.setattr(SchedulerService, "EndSession", noted)
    return calls


async def test_a_session_is_ended_in_every_cell_that_answers(ends):
    async with cells(3) as rigs, gateway(map(address, rigs)) as caller:
        await rigs[0].stop()
        got = await caller.delete("/v1/sessions/run/7", {"X-Baton-Tenant": "acme"})
        assert got.json == {"id": "run/7", "object": "session", "deleted": True}
        assert ends == [("acme", "run/7")] * 2
        assert (await caller.delete("/v1/sessions/" + "x" * 300)).status == 200
        assert ends[-1][1] == usable_id("x" * 300)


async def test_only_its_own_tenant_ends_a_session(tmp_path, ends):
    async with configured(tmp_path, **KEYS) as rig, gateway(address(rig)) as caller:
        token = (await rig.client(ACME).issue_batch_token("b", 10)).token
        for key in ("sk-wrong", token):
            assert (
                await caller.delete("/v1/sessions/s", {"Authorization": f"Bearer {key}"})
            ).status == 401
        await caller.delete(
            "/v1/sessions/s", {"Authorization": f"Bearer {ACME}", "X-Baton-Tenant": "globex"}
        )
        assert ends == [("acme", "s")]
