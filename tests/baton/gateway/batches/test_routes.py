import hashlib
import json

import openai
import pytest
from openai.types import Batch

from baton.gateway.batches.store import batches
from tests.support.rigs.batch_rig import (
    echoes,
    ended,
    line,
    numbered,
    reach,
    read,
    run,
    start,
    texts,
)
from tests.support.rigs.gateway_rig import CHAT, HI, TEXT, gateway
from tests.support.rigs.secured import ACME, GLOBEX, KEYS, configured
from tests.support.rigs.server_rig import until


async def test_a_batch_runs_at_the_flex_priority_and_is_as_the_openai_package_expects(caller):
    sdk, expiry = caller.sdk, {"anchor": "created_at", "seconds": 3600}
    lines = [*numbered(30), line("bad", prompt="a", temperature="hot")]
    made = await start(sdk, lines, metadata={"job": "é\0"}, output_expires_after=expiry)
    assert (made.status, made.expires_at - made.created_at) == ("validating", 86_400)
    batch = Batch.model_validate((await ended(sdk, made)).to_dict())
    assert (batch.status, batch.priority, batch.metadata) == ("completed", 10, {"job": "é\0"})
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert batch.request_counts.to_dict() == {"total": 31, "completed": 30, "failed": 1}
    assert await texts(sdk, batch) == echoes(30)
    tokens_in = sum(len(custom_id) for custom_id, _ in echoes(30))
    assert (batch.usage.input_tokens, batch.usage.output_tokens) == (tokens_in, tokens_in + 60)
    first = (await read(sdk, batch.output_file_id))[0]
    assert first["id"].startswith("batch_req_") and first["error"] is None
    assert first["response"]["status_code"] == 200
    assert first["response"]["request_id"] == first["response"]["body"]["id"]
    (bad,) = await read(sdk, batch.error_file_id)
    assert (bad["custom_id"], bad["line"], bad["response"]["status_code"]) == ("bad", 31, 400)
    assert bad["response"]["body"]["error"]["param"] == "temperature"
    file = await sdk.files.retrieve(batch.output_file_id)
    assert (file.purpose, file.expires_at - file.created_at) == ("batch_output", 3600)
    with pytest.raises(openai.ConflictError, match="its status is completed"):
        await sdk.batches.cancel(batch.id)
    with pytest.raises(openai.BadRequestError, match="purpose is batch_output"):
        await sdk.batches.create(input_file_id=file.id, endpoint=TEXT, completion_window="24h")


@pytest.mark.parametrize(
    "url, body, kind",
    [
        (CHAT, {"messages": HI, "max_tokens": 4}, "chat.completion"),
        ("/v1/responses", {"input": "hi", "max_output_tokens": 4}, "response"),
    ],
)
async def test_lines_may_be_chats_or_responses(caller, url, body, kind):
    batch = await run(caller.sdk, [line("a\0\u2028", url, model="echo", **body)], url)
    (result,) = await read(caller.sdk, batch.output_file_id)
    assert (result["custom_id"], result["response"]["body"]["object"]) == ("a\0\u2028", kind)
    assert (batch.model, batch.usage.input_tokens, batch.usage.output_tokens) == ("echo", 8, 4)


async def test_batches_are_listed_newest_first_a_page_at_a_time(caller):
    ids = [(await start(caller.sdk, numbered(1))).id for _ in range(3)]
    page = await caller.sdk.batches.list(limit=2)
    assert ([each.id for each in page.data], page.has_more) == (ids[:0:-1], True)
    assert [each.id async for each in caller.sdk.batches.list(limit=1)] == ids[::-1]
    for query, param in (("limit=101", "limit"), ("after=%00", "after")):
        assert (await caller.get(f"/v1/batches?{query}")).error["param"] == param


@pytest.mark.parametrize(
    "window, status", [("24h", "cancelled"), pytest.param("3s", "expired", marks=pytest.mark.slow)]
)
async def test_a_batch_that_is_cut_short_has_one_result_for_each_line(
    caller, rig, worker, window, status
):
    sdk, endless = caller.sdk, [line(f"long-{n}", prompt="a", max_tokens=10**6) for n in range(20)]
    batch = await start(sdk, numbered(3) + endless, completion_window=window)
    if status == "cancelled":
        await reach(sdk, batch, lambda now: now.request_counts.completed == 3)
        assert (await sdk.batches.cancel(batch.id)).cancelling_at
    batch = await ended(sdk, batch)
    assert batch.status == status and getattr(batch, f"{status}_at")
    done, errors = await texts(sdk, batch), await read(sdk, batch.error_file_id)
    assert {(each["response"], each["error"]["code"]) for each in errors} == {
        (None, f"batch_{status}")
    }
    ids = [custom_id for custom_id, _ in done] + [each["custom_id"] for each in errors]
    assert sorted(ids) == sorted(json.loads(each)["custom_id"] for each in numbered(3) + endless)
    assert (batch.request_counts.completed, batch.request_counts.failed) == (len(done), len(errors))
    await rig.idle()


async def test_a_bad_field_is_named(caller):
    good = {"input_file_id": "file-1", "endpoint": TEXT, "completion_window": "24h"}
    for change, param in (
        ({"endpoint": "/v1/moderations"}, "endpoint"),
        ({"input_file_id": None}, "input_file_id"),
        ({"completion_window": "8d"}, "completion_window"),
        ({"metadata": {"a": 1}}, "metadata"),
        ({"output_expires_after": {"seconds": 5}}, "output_expires_after.seconds"),
        ({"priority": "high"}, "priority"),
        ({"priorty": 1}, "priorty"),
    ):
        got = await caller.post("/v1/batches", good | change)
        assert (got.status, got.error["param"]) == (400, param)
    assert (await caller.post("/v1/batches", good)).error["code"] == "file_not_found"
    assert (await caller.get("/v1/batches/%00")).error["code"] == "batch_not_found"


async def test_a_tenant_has_a_limit_of_unfinished_batches(rig, monkeypatch):
    monkeypatch.setattr(batches, "MAX_UNFINISHED_BATCHES", 1)
    async with gateway(f"127.0.0.1:{rig.port}") as caller:
        sdk = caller.sdk
        first = await start(sdk, numbered(1))
        with pytest.raises(openai.RateLimitError, match="has 1 unfinished batches"):
            await start(sdk, numbered(1))
        await start(sdk.with_options(default_headers={"X-Baton-Tenant": "other"}), numbered(1))
        assert (await ended(sdk, await sdk.batches.cancel(first.id))).status == "cancelled"
        await start(sdk, numbered(1))


async def test_with_no_database_a_batch_gets_a_503(rig):
    async with gateway(f"127.0.0.1:{rig.port}", database="none") as caller:
        got = await caller.get("/v1/batches")
        assert (got.status, got.error["code"]) == (503, "database_unavailable")


async def test_a_key_decides_whose_a_batch_is_and_how_urgent_it_may_be(tmp_path):
    keys = KEYS | {
        "api_keys": [KEYS["api_keys"][0], KEYS["api_keys"][1] | {"most_urgent_priority": 20}]
    }
    async with configured(tmp_path, **keys) as rig, gateway(f"127.0.0.1:{rig.port}") as caller:
        await rig.worker(steps=0)
        acme, globex = (caller.sdk.with_options(api_key=key) for key in (ACME, GLOBEX))
        lines = [line("a", prompt="a", priority=-100, tenant="other")]
        batch = await start(acme, lines, extra_body={"priority": -5})
        await start(globex, lines)

        async def both():
            return len(found := await rig.requests()) == 2 and found

        live = {(tenant, each.priority) for (tenant, _), each in (await until(both)).items()}
        assert live == {("acme", -5), ("globex", 20)}
        with pytest.raises(openai.PermissionDeniedError):
            await start(acme, lines, extra_body={"priority": -6})
        for call in (globex.batches.retrieve, globex.batches.cancel):
            with pytest.raises(openai.NotFoundError):
                await call(batch.id)
        with pytest.raises(openai.NotFoundError):
            await globex.batches.create(
                input_file_id=batch.input_file_id, endpoint=TEXT, completion_window="24h"
            )
        assert [each.id async for each in acme.batches.list()] == [batch.id]
        assert (await caller.get("/v1/batches")).status == 401


async def test_no_key_is_stored_and_a_revoked_one_ends_its_batch_with_the_results_so_far(tmp_path):
    database = f"sqlite:///{tmp_path}/data/baton.db"
    spare = {"key": "sk-spare-5e1f7c", "tenant": "acme"}
    keys = KEYS | {"api_keys": [*KEYS["api_keys"], spare]}
    async with (
        configured(tmp_path, **keys) as rig,
        gateway(f"127.0.0.1:{rig.port}", database=database) as caller,
    ):
        await rig.worker()
        acme, other = (caller.sdk.with_options(api_key=key) for key in (ACME, spare["key"]))
        batch = await start(acme, [*numbered(3), line("long", prompt="a", max_tokens=10**6)])
        await reach(acme, batch, lambda now: now.request_counts.completed == 3)
        stored = b"".join(path.read_bytes() for path in (tmp_path / "data").iterdir())
        digest = hashlib.sha256(ACME.encode())
        assert b"baton-batch." in stored
        assert not any(
            x in stored for x in (ACME.encode(), digest.digest(), digest.hexdigest().encode())
        )
        rig.rewrite(**keys | {"api_keys": [spare]})
        batch = await ended(other, batch)
        assert (batch.status, batch.errors.data[0].code) == ("failed", "key_revoked")
        assert await texts(other, batch) == echoes(3)
        (rest,) = await read(other, batch.error_file_id)
        assert (rest["custom_id"], rest["error"]["code"]) == ("long", "batch_failed")
