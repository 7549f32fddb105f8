"""A browser may call the API only from the origins that are listed."""

import asyncio

import pytest

from baton.config.settings import SettingError
from baton.gateway import ApiSettings
from tests.support.rigs.gateway_rig import CHAT, TEXT, gateway

PAGE = "https://chat.example"
ALLOW = "Access-Control-Allow-Origin"


async def preflight(caller, origin, path=CHAT):
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    headers["Access-Control-Request-Headers"] = "authorization,x-stainless-os"
    async with caller.session.options(caller.url + path, headers=headers) as response:
        return response.status, response.headers, await response.text()


@pytest.mark.parametrize("listed", [("http://localhost:3000", "https://Chat.example/"), ("*",)])
async def test_a_listed_origin_may_send_any_header_and_read_every_reply(scheduler, listed):
    async with gateway(scheduler.address, cors_origin=listed) as caller:
        for path in (CHAT, "/v1/messages", "/v1/models"):
            status, headers, _ = await preflight(caller, PAGE, path)
            assert (status, headers[ALLOW]) == (204, PAGE)
            assert headers["Access-Control-Allow-Headers"] == "authorization,x-stainless-os"
        _, headers, _ = await preflight(caller, PAGE, "/v1/sessions/s")
        assert "DELETE" in headers["Access-Control-Allow-Methods"]
        page = {"Origin": PAGE}
        call = asyncio.create_task(caller.post(TEXT, {"prompt": "a", "stream": True}, page))
        scheduler.end(await scheduler.accept())
        for got in (await call, await caller.post(TEXT, b"{", page)):
            assert (got.headers[ALLOW], got.headers["Vary"]) == (PAGE, "Origin")
        assert ALLOW not in (await caller.get("/healthz", headers=page)).headers


@pytest.mark.parametrize("listed", [(), (PAGE,)])
async def test_another_origin_is_told_of_the_flag_and_reads_nothing(scheduler, listed):
    other = PAGE + ".other.example"
    async with gateway(scheduler.address, cors_origin=listed) as caller:
        status, headers, text = await preflight(caller, other)
        assert status == 403 and "--cors-origin" in text and ALLOW not in headers
        assert ALLOW not in (await caller.get("/v1/models", headers={"Origin": other})).headers


@pytest.mark.parametrize("origin", ["chat.example", PAGE + "/app", "https://*.example", ""])
def test_what_no_browser_would_send_as_an_origin_is_refused(origin):
    with pytest.raises(SettingError, match="--cors-origin must be"):
        ApiSettings(cors_origin=(origin,))
