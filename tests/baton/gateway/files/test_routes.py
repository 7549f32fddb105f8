"""The Files API, from the openai package to the database."""

import asyncio
import random

import aiohttp
import grpc
import openai
import pytest

from baton.client import AsyncClient, BatonError
from baton.gateway.files import routes
from baton.gateway.http import limits
from baton.gateway.storage import sweeper
from baton.gateway.storage.file_writer import CHUNK_BYTES
from baton.gateway.storage.tables.files import file_chunks, files
from tests.support.rigs.secured import ACME, KEYS, OPERATOR, WORKER
from tests.support.rigs.server_rig import until

MIB = 2**20
AS_ACME = {"Authorization": f"Bearer {ACME}"}
FORM = AS_ACME | {"Content-Type": "multipart/form-data; boundary=B"}
END = b"\r\n--B--\r\n"


def part(name, value=b"", more=""):
    return (
        f'\r\n--B\r\nContent-Disposition: form-data; name="{name}"{more}\r\n\r\n'.encode() + value
    )


HEAD = part("purpose", b"batch") + part("file", more='; filename="a"')


def upload(sdk, content=b"{}", name="in.jsonl", purpose="batch", **options):
    return sdk.files.create(file=(name, content), purpose=purpose, **options)


async def names(sdk, **options):
    return [file.filename async for file in sdk.files.list(**options)]


async def unending(*pieces):
    for piece in pieces:
        yield piece
    await asyncio.Event().wait()


async def has_rows(stored, table, count):
    return await stored.count(table) == count


async def test_a_file_is_read_back_through_another_gateway_until_it_is_deleted(stored):
    one, other = await stored.gateway(), await stored.gateway()
    content = random.Random(0).randbytes(2 * CHUNK_BYTES + 1) + b"\r\n--"
    file = await upload(one.acme, content, "../é <b>.jsonl")
    assert (file.bytes, file.filename, file.purpose) == (len(content), "../é <b>.jsonl", "batch")
    assert file.expires_at - file.created_at == 30 * 86_400
    assert await other.acme.files.retrieve(file.id) == file
    download = (await other.acme.files.content(file.id)).response
    assert download.content == content
    assert download.headers["Content-Disposition"].endswith("..%2F%C3%A9%20%3Cb%3E.jsonl")
    assert (await other.acme.files.delete(file.id)).deleted
    with pytest.raises(openai.NotFoundError):
        await one.acme.files.content(file.id)
    await until(lambda: has_rows(stored, files, 0))
    assert await stored.count(file_chunks) == 0
    empty = await upload(one.acme, b"", expires_after={"anchor": "created_at", "seconds": 3600})
    assert empty.expires_at - empty.created_at == 3600
    assert (await one.acme.files.content(empty.id)).content == b""


async def test_a_list_is_paged_in_either_order_even_while_its_files_are_deleted(stored):
    sdk = (await stored.gateway()).acme
    for name in "abcde":
        await upload(sdk, name=name, purpose="batch" if name in "ace" else "user_data")
    assert await names(sdk, limit=2) == list("edcba")
    assert await names(sdk, limit=2, order="asc", purpose="batch") == list("ace")
    for bad in ({"limit": 0}, {"order": "up"}, {"after": "\0"}, {"purpose": "\0"}):
        with pytest.raises(openai.BadRequestError, match=next(iter(bad))):
            await names(sdk, **bad)
    deleted = [await sdk.files.delete(file.id) async for file in sdk.files.list(limit=2)]
    assert (len(deleted), await names(sdk)) == (5, [])


async def test_only_its_tenant_and_an_operator_who_names_that_tenant_see_a_file(stored):
    caller = await stored.gateway()
    file, claim = await upload(caller.acme), {"X-Baton-Tenant": "acme"}
    operator = caller.sdk.with_options(api_key=OPERATOR)
    for sdk in (caller.globex, caller.globex.with_options(default_headers=claim), operator):
        assert await names(sdk) == []
        for call in (sdk.files.retrieve, sdk.files.content, sdk.files.delete):
            with pytest.raises(openai.NotFoundError):
                await call(file.id)
    assert await names(operator, extra_headers=claim) == ["in.jsonl"]
    token = (await stored.scheduler.client(ACME).issue_batch_token("batch_1", 10)).token
    for key, status in ((token, 401), ("sk-wrong", 401), (WORKER, 403)):
        got = await caller.get("/v1/files", headers={"Authorization": f"Bearer {key}"})
        assert got.status == status
    assert (await caller.get("/v1/files/%00%ff", headers=AS_ACME)).status == 404


async def test_a_revoked_key_is_not_good_again_when_the_scheduler_goes_away(stored, monkeypatch):
    monkeypatch.setattr("baton.gateway.catalog.FRESH_S", 0)
    caller = await stored.gateway()

    async def answers(status):
        return (await caller.get("/v1/files", headers=AS_ACME)).status == status

    assert await answers(200)
    stored.scheduler.rewrite(**KEYS | {"api_keys": KEYS["api_keys"][1:]})
    await until(lambda: answers(401))

    async def is_away(*_, **__):
        raise BatonError(grpc.StatusCode.UNAVAILABLE, "it is away")

    monkeypatch.setattr(AsyncClient, "list_offers", is_away)
    assert await answers(503)


async def test_a_file_over_the_limit_is_refused_before_the_rest_is_sent(stored):
    caller = await stored.gateway(max_file_mib=1)
    assert (await upload(caller.acme, bytes(MIB))).bytes == MIB
    with pytest.raises(openai.APIStatusError, match="--max-file-mib of 1"):
        await upload(caller.acme, bytes(MIB + 1))
    declared = FORM | {"Content-Length": str(2 * MIB)}
    for body, headers in ((unending(HEAD), declared), (unending(HEAD, bytes(2 * MIB)), FORM)):
        got = await caller.post("/v1/files", body, headers)
        assert (got.status, got.error["code"]) == (413, "file_too_large")


async def test_uploads_at_once_cannot_pass_a_tenants_limits(stored):
    async def taken(uploads):
        results = await asyncio.gather(*uploads, return_exceptions=True)
        refusals = [each for each in results if isinstance(each, Exception)]
        assert {each.code for each in refusals} == {"storage_limit_exceeded"}
        return [each for each in results if each not in refusals]

    callers = [await stored.gateway(max_files=3, max_files_mib=2) for _ in range(2)]
    kept = await taken(upload(caller.acme) for caller in callers * 3)
    assert len(kept) == 3
    await callers[0].acme.files.delete(kept[0].id)
    await upload(callers[0].acme)
    await upload(callers[0].globex, bytes(MIB))
    assert len(await taken(upload(caller.globex, bytes(MIB)) for caller in callers)) <= 1


async def test_an_expired_file_and_half_an_upload_are_deleted(stored, monkeypatch):
    monkeypatch.setattr(sweeper, "SWEEP_S", 0.02)
    monkeypatch.setattr(routes, "MAX_TRANSFERS", 1)
    caller, brief = await stored.gateway(), await stored.gateway(file_retention_days=1e-6)
    half = asyncio.create_task(caller.post("/v1/files", unending(HEAD, bytes(MIB)), FORM))
    await until(lambda: stored.count(file_chunks))
    assert await names(caller.acme) == []
    with pytest.raises(openai.RateLimitError, match="uploads and downloads open"):
        await upload(caller.acme)
    await upload(brief.globex)
    half.cancel()
    await until(lambda: has_rows(stored, files, 0))
    assert await stored.count(file_chunks) == 0


async def test_a_bad_form_is_refused_by_name(stored, monkeypatch):
    caller, file = await stored.gateway(), part("file", b"x")
    for body, words in [
        (b"", "multipart"),
        (HEAD + b"cut short", "multipart"),
        (b"\n" * 1000 + HEAD + END, "multipart"),
        (file + END, "purpose is missing"),
        (part("purpose", b"batch") + END, "file is missing"),
        (file + part("purpose", b"batch_output") + END, "purpose must be one of"),
        (part("purpose", bytes(1000)) + END, "256 bytes"),
        (HEAD + file + END, "once each"),
        (HEAD + part("colour") + END, "colour"),
        (HEAD + part("expires_after[seconds]", b"5") + END, "3,600"),
        (HEAD + part("expires_after[anchor]", b"now") + END, "created_at"),
        (part("file", more=f'; filename="{"a" * 256}"') + END, "255"),
    ]:
        got = await caller.post("/v1/files", body, FORM)
        assert got.status == 400 and words in got.error["message"], (body[:200], got.data)
    assert (await caller.post("/v1/files", {"file": "x"}, AS_ACME)).status == 400
    monkeypatch.setattr(limits, "BODY_TIMEOUT_S", 0.05)
    assert (await caller.post("/v1/files", unending(HEAD), FORM)).status == 408
    assert await names(caller.acme) == []


async def test_a_download_that_loses_its_file_is_cut_off_and_not_ended(stored, database):
    caller = await stored.gateway()
    file = await upload(caller.acme, bytes(CHUNK_BYTES + 1))
    last = file_chunks.delete().where(file_chunks.c.start_byte > 0)
    await database.write(lambda connection: connection.execute(last))
    with pytest.raises(aiohttp.ClientError):
        await caller.get(f"/v1/files/{file.id}/content", headers=AS_ACME)
