"""Changes to the configuration of a running scheduler."""

import logging

import grpc
import pytest

from scheduler_svc.server import reloading
from tests.support.rigs.secured import ACME, GLOBEX, KEYS, OPERATOR, configured, outcome, point
from tests.support.rigs.server_rig import until


@pytest.fixture
def logged(caplog, monkeypatch):
    """Waits for a line, and returns it. Later waits see only later lines."""
    monkeypatch.setattr(reloading, "POLL_S", 0.02)
    caplog.set_level(logging.INFO)

    async def logged(words):
        await until(lambda: words in caplog.text)
        line = next(line for line in caplog.messages if words in line)
        caplog.clear()
        return line

    return logged


def run(client, prompt="hi", **options):
    return outcome(client.generate(prompt, **{"max_tokens": 2} | options).result())


async def test_a_revoked_key_starts_nothing_more_on_its_open_stream(tmp_path, logged):
    async with configured(tmp_path, **KEYS) as rig:
        worker, client = await rig.worker(steps=0), rig.client(ACME)
        running = client.generate("abc", max_tokens=6)
        await running.accepted()
        rig.rewrite(**KEYS | {"api_keys": [{"key": "fresh", "tenant": "acme"}]})
        await logged("reloaded the settings: 0 tenants, 3 keys")
        assert await run(client) == "UNAUTHENTICATED: the key is unknown, or has been revoked"
        worker.allow()
        assert await run(client, api_key="fresh") == "OK"
        assert (await running.result()).text == "abcabc"


async def test_a_worker_whose_key_is_revoked_is_disconnected(tmp_path, logged):
    second = [{"key": "second", "role": "worker"}]
    async with configured(tmp_path, **KEYS | {"api_keys": second}) as rig:
        await rig.worker("kept")
        rig.worker_key = "second"
        revoked = await rig.worker("revoked")
        rig.rewrite(**KEYS)
        assert (await revoked.status())[0] is grpc.StatusCode.UNAUTHENTICATED
        (model,) = (await rig.client(OPERATOR).cluster()).models
        assert [worker.name for worker in model.workers] == ["kept"]


async def test_quotas_and_limits_change_and_the_rest_waits_for_a_restart(tmp_path, logged):
    async with configured(tmp_path, **KEYS) as rig:
        await rig.worker()
        acme, globex = rig.client(ACME), rig.client(GLOBEX)
        assert await run(acme, max_tokens=50) == await run(globex, "x" * 900) == "OK"
        tenants = {"acme": {"kv_quota_tokens": 40}}
        rig.rewrite(**KEYS, tenants=tenants, max_waiting_tokens=100, policy="fcfs", port=9)
        await logged("a restart is needed for the change to port, policy")
        await rig.worker("late", "mixed", "new")
        for model in ("echo", "new"):
            assert "kv_quota_tokens, which is 40" in await run(acme, max_tokens=50, model=model)
            for prompt in ("x" * 900, [1] * 101):
                assert "--max-waiting-tokens" in await run(globex, prompt, model=model)
        assert {m.policy for m in (await rig.client(OPERATOR).cluster()).models} == {"deadline"}


async def test_a_bad_file_changes_nothing_and_a_good_one_then_counts(tmp_path, logged):
    async with configured(tmp_path, **KEYS) as rig:
        await rig.worker()
        good = rig.path.read_text()
        for text, why in [
            (good + "tenants: {acme: {wei", "not valid YAML"),
            (good[: good.index("  most_urgent")], "give a tenant"),
            ("policy: fcfs\n", "only a restart turns authentication off"),
            (good.replace(OPERATOR, ACME), "--operator-key and entry 1 of api_keys are the same"),
            (good + "higher_priority_first: true\n", "change to higher_priority_first"),
            (None, "cannot read"),
        ]:
            rig.path.unlink() if text is None else rig.path.write_text(text)
            await logged(why)
            assert await run(rig.client(ACME)) == "OK"
            assert (await run(rig.client())).startswith("UNAUTHENTICATED")
        rig.path.write_text(good.replace(ACME, "fresh"))
        await logged("reloaded the settings")
        assert await run(rig.client("fresh")) == "OK"


async def test_a_file_is_not_read_until_it_is_at_rest(tmp_path, logged, monkeypatch):
    async with configured(tmp_path, **KEYS) as rig:
        good, look = rig.path.read_text(), reloading.Reloader._look
        # Each is valid, and one more is written before each look.
        drafts = [good + "tenants:\n" + "".join(f"  {t}:\n" for t in "abc"[:n]) for n in (3, 2, 1)]

        def write_and_look(reloader):
            if drafts:
                rig.path.write_text(drafts.pop())
            return look(reloader)

        monkeypatch.setattr(reloading.Reloader, "_look", write_and_look)
        assert "3 tenants" in await logged("reloaded the settings")


async def test_a_key_s_file_is_followed_through_a_swapped_link(tmp_path, logged):
    for version in ("one", "two"):
        (tmp_path / version).mkdir()
        (tmp_path / version / "key").write_text(version + "\n")
    point(tmp_path / "data", tmp_path / "one")
    async with configured(tmp_path, operator_key_file=str(tmp_path / "data/key")) as rig:
        assert await outcome(rig.client("one").cluster()) == "OK"
        point(tmp_path / "data", tmp_path / "two")
        await logged("reloaded the settings")
        assert await outcome(rig.client("two").cluster()) == "OK"
        assert "revoked" in await outcome(rig.client("one").cluster())


async def test_keys_can_be_turned_on_if_they_let_workers_in(tmp_path, logged):
    async with configured(tmp_path) as rig:
        await rig.worker()
        rig.rewrite(api_keys=KEYS["api_keys"])
        await logged("would lock every worker out")
        assert await run(rig.client()) == "OK"
        rig.rewrite(**KEYS)
        await logged("reloaded the settings")
        assert (await run(rig.client())).startswith("UNAUTHENTICATED")
        assert await run(rig.client(ACME)) == "OK"
