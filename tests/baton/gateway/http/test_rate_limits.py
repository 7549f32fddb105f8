"""What a caller is told of its tenant's rate limits."""

import time
from datetime import datetime

import pytest

from baton.gateway.http.rate_limits import openai_headers
from baton.v1.scheduler_pb2 import RateLimits
from baton.v1.worker_pb2 import Tokenizer
from tests.support.rigs.cells_rig import address, complete
from tests.support.rigs.gateway_rig import HI, gateway
from tests.support.rigs.secured import configured

ACME = {"X-Baton-Tenant": "acme"}


def limited(folder, **limits):
    folder.mkdir(exist_ok=True)
    return configured(folder, tenants={"acme": limits})


@pytest.mark.parametrize(
    ("reset_ms", "written"),
    [(0, "0s"), (11.2, "12ms"), (1500, "1.5s"), (59_999, "59.999s"), (360_000, "6m0s")],
)
def test_only_a_limit_that_is_set_has_headers_and_its_reset_is_a_go_duration(reset_ms, written):
    limits = RateLimits(tokens={"limit": 10**7, "reset_ms": reset_ms})
    assert openai_headers(limits) == {
        "x-ratelimit-limit-tokens": "10000000",
        "x-ratelimit-remaining-tokens": "0",
        "x-ratelimit-reset-tokens": written,
    }


@pytest.mark.parametrize("stream", [False, True])
async def test_every_reply_says_what_is_left_and_one_past_the_limit_is_a_429(tmp_path, stream):
    limits = {"requests_per_minute": 2, "tokens_per_minute": 1000}
    async with limited(tmp_path, **limits) as rig, gateway(address(rig)) as caller:
        await rig.worker()
        replies = [await complete(caller, ACME, stream=stream) for _ in range(3)]
        left = [(got.status, got.headers["x-ratelimit-remaining-requests"]) for got in replies]
        assert left == [(200, "1"), (200, "0"), (429, "0")]
        assert all(got.headers["x-ratelimit-limit-tokens"] == "1000" for got in replies)
        refused = replies[-1]
        assert refused.error["code"] == "rate_limit_exceeded"
        assert "requests_per_minute" in refused.error["message"]
        assert 1 <= int(refused.headers["Retry-After"]) <= 30
        assert not any("ratelimit" in name for name in (await complete(caller)).headers)


async def test_a_message_gets_anthropics_headers_and_error(tmp_path):
    async with limited(tmp_path, requests_per_minute=1) as rig, gateway(address(rig)) as caller:
        await rig.worker(tokenizer=Tokenizer(chat_template="hi"))
        body = {"messages": HI, "max_tokens": 2, "stream": True}
        served, refused = [await caller.post("/v1/messages", body, ACME) for _ in range(2)]
    assert (served.status, refused.status, refused.json["type"]) == (200, 429, "error")
    assert refused.error["type"] == "rate_limit_error" and "Retry-After" in refused.headers
    for got in (served, refused):
        assert got.headers["anthropic-ratelimit-requests-limit"] == "1"
        assert got.headers["anthropic-ratelimit-requests-remaining"] == "0"
        reset = datetime.fromisoformat(got.headers["anthropic-ratelimit-requests-reset"])
        assert 0 < reset.timestamp() - time.time() <= 61


async def test_a_request_past_the_limit_is_not_sent_to_another_cell(tmp_path):
    async with (
        limited(tmp_path / "a", requests_per_minute=1) as a,
        limited(tmp_path / "b", requests_per_minute=1) as b,
        gateway(map(address, (a, b))) as caller,
    ):
        workers = [await rig.worker() for rig in (a, b)]
        assert [(await complete(caller, ACME, session_id="s")).status for _ in "12"] == [200, 429]
        assert sorted(len(worker.places) for worker in workers) == [0, 1]


@pytest.mark.parametrize("fields", [{"n": 4}, {"prompt": ["a" * 60] * 2}])
async def test_more_choices_than_a_minute_allows_are_refused_for_good_and_free(tmp_path, fields):
    limits = {"requests_per_minute": 3, "tokens_per_minute": 100}
    async with limited(tmp_path, **limits) as rig, gateway(address(rig)) as caller:
        await rig.worker()
        got = await complete(caller, ACME, **fields)
        assert got.status == 400 and "_per_minute of" in got.error["message"]
        assert (await complete(caller, ACME, n=3)).status == 200


@pytest.mark.parametrize("fields", [{"n": 3}, {"prompt": ["a", "b", "c"]}])
async def test_choices_that_do_not_all_fit_cost_nothing_and_are_told_when_all_do(tmp_path, fields):
    async with limited(tmp_path, requests_per_minute=3) as rig, gateway(address(rig)) as caller:
        worker = await rig.worker()
        assert (await complete(caller, ACME, n=2)).status == 200
        refused = await complete(caller, ACME, **fields)
        assert refused.status == 429 and "this needs 3" in refused.error["message"]
        assert (await complete(caller, ACME)).status == 200
        assert len(worker.places) == 3
