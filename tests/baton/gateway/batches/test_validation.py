import json

from baton.gateway.batches import input_file, validation
from scheduler_svc.server.settings import ModelEntry
from tests.support.rigs.batch_rig import echoes, ended, line, numbered, reach, run, start, texts
from tests.support.rigs.gateway_rig import CHAT, gateway
from tests.support.rigs.server_rig import serving


def problems(batch):
    assert (batch.status, batch.output_file_id, batch.error_file_id) == ("failed", None, None)
    assert batch.failed_at and not batch.in_progress_at
    return [(error.line, error.code, error.param) for error in batch.errors.data]


async def test_a_byte_order_mark_crlf_and_blank_lines_change_nothing(caller):
    first, second, third = numbered(3)
    saved = f"\ufeff{first}\r\n\r\n  \r\n{second}\r\n\ufeff{third}\r\n\r\n".encode()
    assert await texts(caller.sdk, await run(caller.sdk, saved)) == echoes(3)


async def test_each_bad_line_is_named_by_its_number_and_none_runs(caller, worker, monkeypatch):
    monkeypatch.setattr(input_file, "MAX_LINE_BYTES", 500)
    lines = [
        line("a"),
        "",
        '{"custom_id": "b",}',
        line("a"),
        "[]",
        json.dumps({"body": {}}),
        json.dumps({"custom_id": 7, "body": {}}),
        json.dumps({"custom_id": "c", "body": "text"}),
        json.dumps({"custom_id": "d", "method": "GET", "body": {}}),
        line("e", CHAT),
        line("f", model="other"),
        line("g", prompt="x" * 500),
        line("é"),
    ]
    batch = await run(caller.sdk, "\n".join(lines).encode("cp1252"))
    assert problems(batch) == [
        (3, "invalid_json_line", None),
        (4, "duplicate_custom_id", "custom_id"),
        (5, "invalid_json_line", None),
        (6, "missing_required_parameter", "custom_id"),
        (7, "invalid_value", "custom_id"),
        (8, "invalid_value", "body"),
        (9, "invalid_method", "method"),
        (10, "mismatched_url", "url"),
        (11, "mismatched_model", "body.model"),
        (12, "line_too_long", None),
        (13, "invalid_json_line", None),
    ]
    messages = [error.message for error in batch.errors.data]
    assert messages[0].startswith("the line is not JSON: ") and "line 1" not in messages[0]
    assert messages[1] == "custom_id 'a' is also that of line 1"
    assert "not UTF-8" in messages[-1] and not worker.places


async def test_a_file_is_refused_if_it_is_blank_too_long_or_cut_short(caller, monkeypatch):
    monkeypatch.setattr(validation, "MAX_LINES", 2)
    monkeypatch.setattr(validation, "MAX_ERRORS", 3)
    sdk = caller.sdk
    assert problems(await run(sdk, b"\r\n")) == [(None, "empty_file", None)]
    assert problems(await run(sdk, numbered(4))) == [(3, "too_many_requests", None)]
    assert [number for number, *_ in problems(await run(sdk, ["x"] * 9))] == [1, 2, 3]
    cut_short = "\n".join(numbered(2)).encode("utf-16")[:-1]
    assert problems(await run(sdk, cut_short)) == [(2, "invalid_file", None)]


async def test_an_unknown_model_fails_the_batch(caller, monkeypatch):
    monkeypatch.setattr(validation, "UNKNOWN_MODEL_S", 0)
    batch = await run(caller.sdk, ["", line("a", model="ech0", prompt="a")])
    assert problems(batch) == [(2, "model_not_found", "model")]


async def test_a_batch_waits_for_the_first_worker_and_keeps_its_deleted_file(rig, monkeypatch):
    monkeypatch.setattr(validation, "UNKNOWN_MODEL_S", 0)
    async with gateway(f"127.0.0.1:{rig.port}") as caller:
        batch = await start(caller.sdk, numbered(2))
        await caller.sdk.files.delete(batch.input_file_id)
        assert (await caller.sdk.batches.retrieve(batch.id)).status == "validating"
        await rig.worker()
        assert await texts(caller.sdk, await ended(caller.sdk, batch)) == echoes(2)


async def test_lines_with_no_model_keep_the_one_that_had_workers_when_they_were_checked(
    database_url,
):
    models = {"echo": ModelEntry(), "spare": ModelEntry()}
    async with (
        serving(models=models) as rig,
        gateway(f"127.0.0.1:{rig.port}", database=database_url) as caller,
    ):
        batch = await start(caller.sdk, numbered(20))
        worker = await rig.worker(max_sequences=1, steps=0)
        batch = await reach(caller.sdk, batch, lambda now: now.status != "validating")
        assert (batch.status, batch.model) == ("in_progress", "echo")
        await rig.worker("other", "mixed", "spare")
        worker.allow()
        assert await texts(caller.sdk, await ended(caller.sdk, batch)) == echoes(20)
        batch = await run(caller.sdk, numbered(1))
        assert problems(batch) == [(1, "missing_required_parameter", "body.model")]
