"""When usage is collected, who may see it, and `baton usage`."""

import asyncio
import csv
import io
from datetime import UTC, datetime
from functools import partial

from baton.gateway.usage.store import Query, read_usage
from tests.support.commands import baton
from tests.support.databases import opened
from tests.support.rigs.cells_rig import address, cells
from tests.support.rigs.gateway_rig import gateway
from tests.support.rigs.secured import ACME, GLOBEX, KEYS, OPERATOR, WORKER, configured
from tests.support.rigs.server_rig import ask, serving, until
from tests.support.rigs.usage_rig import charged, counts, summed

USAGE = "/v1/usage"


async def stored(url):
    async with opened(url) as database:
        return summed(await database.read(partial(read_usage, Query())))


async def test_usage_is_stored_unasked_and_once_more_as_a_gateway_stops(database_url, monkeypatch):
    async with serving() as rig:
        await rig.worker()
        for requests, interval_s in enumerate((0.01, 60), 1):
            monkeypatch.setattr("baton.gateway.usage.collector.INTERVAL_S", interval_s)
            async with gateway(address(rig), database=database_url):
                await rig.many().run(ask("ab", max_tokens=3))
                if interval_s < 1:
                    await until(lambda: has_any(database_url))
            assert await stored(database_url) == counts(requests, 2 * requests, 0, 3 * requests)


async def has_any(url):
    return (await stored(url))["requests"]


async def test_what_a_stopping_scheduler_had_is_kept_until_the_database_is_back(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("baton.gateway.usage.collector.INTERVAL_S", 60)
    (obstacle := tmp_path / "folder").write_text("a file where the database's folder should be")
    url = f"sqlite:///{obstacle}/baton.db"
    async with cells(1) as (rig,), gateway(address(rig), database=url) as caller:
        await rig.worker()
        await rig.many().run(ask("ab", max_tokens=3))
        got = await caller.get(USAGE)
        assert (got.status, got.error["code"]) == (503, "database_unavailable")
        await rig.many().run(ask("ab", max_tokens=4))
        await rig.stop()
        obstacle.unlink()
        obstacle.mkdir()
        assert await charged(caller) == counts(2, 4, 0, 7)
        (warning,) = (await caller.get(USAGE)).json["warnings"]
        assert address(rig) in warning and "does not answer" in warning


async def test_a_tenant_sees_its_own_and_an_operator_all_once_the_gateway_has_its_key(tmp_path):
    (key_file := tmp_path / "key").write_text("sk-wrong")
    async with (
        configured(tmp_path, usage_key="sk-usage", **KEYS) as rig,
        gateway(address(rig), usage_key_file=key_file) as caller,
    ):

        async def get(key, **params):
            headers = {"Authorization": f"Bearer {key}", "X-Baton-Tenant": "globex"}
            return await caller.get(USAGE, headers=headers, params=params)

        async def tenants(key, **params):
            return [row["tenant"] for row in (await get(key, **params)).json["data"]]

        await rig.worker()
        for key in (ACME, GLOBEX):
            await rig.client(key).generate("ab", max_tokens=2).result()
        (warning,) = (await get(ACME)).json["warnings"]
        assert "--usage-key" in warning and address(rig) not in warning
        key_file.write_text("sk-usage")
        assert await tenants(OPERATOR) == ["acme", "globex"]
        assert await tenants(ACME) == await tenants(OPERATOR, tenant="acme") == ["acme"]
        assert (await get(ACME)).json["warnings"] == []
        assert (await get(ACME, tenant="globex")).status == 403
        token = (await rig.client(ACME).issue_batch_token("b", 0)).token
        refused = [(await get(key)).status for key in ("sk-usage", WORKER, "sk-none", token)]
        assert refused == [403, 403, 401, 401]


async def test_a_bad_query_is_named_and_a_gateway_with_no_database_says_so():
    async with serving() as rig, gateway(address(rig), database="none") as caller:
        for name, params in [
            ("since", {"since": "2026-02-30"}),
            ("since", {"since": "2026-02-02", "until": "2026-02-01"}),
            ("tenant", {"tenant": "a\0"}),
            ("page", {"page": "WzEsMiwzXQ=="}),
            ("page", {"page": "é"}),
            ("query", {"tennant": "a"}),
        ]:
            got = await caller.get(USAGE, params=params)
            assert (got.status, got.error["param"]) == (400, name)
        assert "--database" in (await caller.get(USAGE)).error["message"]


async def test_the_command_prints_a_table_csv_or_json_in_which_names_stay_text(monkeypatch):
    monkeypatch.setattr("baton.gateway.usage.routes.PAGE_ROWS", 4)
    in_csv = {"": "", "+1": "'+1", "007": "'007", '=A("b",1)': '\'=A("b",1)', "@a": "'@a"}
    in_csv |= {"TRUE": "'TRUE", "[red]é": "'[red]é", "a;=1": "a;'=1", "acme": "acme"}
    in_csv |= {"mar-5": "'mar-5"}
    async with serving() as rig, gateway(address(rig)) as caller:
        usage = partial(asyncio.to_thread, baton, "usage", f"--gateway={caller.url}")
        assert (await usage()).out == "There is no usage to show.\n"
        await rig.worker()
        many, first_day = rig.many(), datetime.now(UTC).date().isoformat()
        for tenant in in_csv:
            await many.run(ask("a" * 1000, tenant=tenant, max_tokens=3))

        report = (await usage("--json", "--since=yesterday", "--until=today")).json()
        assert sorted(row["tenant"] for row in report["usage"]) == list(in_csv)
        assert report["total"] == counts(10, 10_000, 0, 30)
        assert report["usage"][0]["day"] >= first_day
        header, *rows = csv.reader(io.StringIO((await usage("--csv", "--by=tenant,model")).out))
        assert header == ["tenant", "model", *counts()]
        assert rows == [[name, "echo", "1", "1000", "0", "3"] for name in in_csv.values()]
        lines = [line.split() for line in (await usage("--by=tenant")).out.splitlines()]
        assert [line[0] for line in lines] == ["tenant", "(none)", *[*in_csv][1:], "total"]
        assert lines[-1] == ["total", "10", "10,000", "0", "30"]

        assert (await usage("--json", "--tenant=acme")).json()["total"]["requests"] == 1
        for flag in ("--until=2020-01-01", "--only-model=other"):
            assert (await usage("--json", flag)).json()["usage"] == []
        for flags in (["--since=soon"], ["--by=week"], ["--csv", "--json"]):
            done = await usage(*flags)
            assert done.status and flags[0].partition("=")[0] in done.err
