import asyncio
import json
import shlex
import signal
import subprocess

import pytest

from baton_cli.batches import following
from tests.support.cluster import BATON
from tests.support.commands import baton
from tests.support.rigs.batch_rig import line, numbered, reach, shorten_waits, start
from tests.support.rigs.gateway_rig import gateway
from tests.support.rigs.server_rig import serving


@pytest.fixture
async def cluster(monkeypatch, tmp_path):
    """A worker, and a caller of the gateway that the command goes to."""
    shorten_waits(monkeypatch)
    monkeypatch.setattr(following, "POLL_S", 0.02)
    monkeypatch.chdir(tmp_path)
    async with serving() as rig, gateway(f"127.0.0.1:{rig.port}") as caller:
        monkeypatch.setenv("BATON_GATEWAY", caller.url)
        yield await rig.worker(), caller


async def batch(*arguments):
    return await asyncio.to_thread(baton, "batch", *arguments)


def ids_in(path):
    return [json.loads(each)["custom_id"] for each in path.read_bytes().splitlines()]


async def test_it_saves_results_and_errors_and_replaces_them_only_if_told_to(cluster, tmp_path):
    source, results, errors = (tmp_path / f"é job.{x}jsonl" for x in ("", "results.", "errors."))
    source.write_text("\r\n".join(["", *numbered(2), line("bad", prompt=5)]), "utf-16")
    done = await batch(source.name)
    assert (done.status, ids_in(results), ids_in(errors)) == (1, ["line-0", "line-1"], ["bad"])
    assert done.out == "2 of 3 requests completed, with 12 tokens in and 16 out\n"
    assert "1 did not complete, and é job.errors.jsonl says why" in done.err
    source.write_text(line("new"))
    refused = await batch(source)
    assert refused.status == 2 and "exists; name another --output" in refused.err
    assert (await batch(source, "--output", source, "--overwrite")).status == 2
    assert (await batch(source, "--overwrite", "--json", "--priority=3")).json()["priority"] == 3
    assert (ids_in(results), set(tmp_path.glob("*.*"))) == (["new"], {source, results})
    assert {file.purpose async for file in cluster[1].sdk.files.list()} == {"batch_output"}


async def test_a_bad_line_is_named_and_nothing_is_written(cluster, tmp_path):
    (source := tmp_path / "job.jsonl").write_text(
        "\n".join(["junk", line("b", "/v2"), line("a"), line("a")])
    )
    done = await batch(source)
    assert done.status == 1 and "line 1: the line is not JSON" in done.err
    assert "line 2: url is '/v2', but the batch's endpoint is /v1/completions" in done.err
    assert "line 4: custom_id 'a' is also that of line 3" in done.err
    assert [*tmp_path.glob("*.jsonl")] == [source]


@pytest.mark.slow
async def test_it_comes_back_to_a_batch_after_ctrl_c(cluster, tmp_path):
    worker, _ = cluster
    worker.allow(0)
    (tmp_path / "my job.jsonl").write_text(line("a"))
    arguments = [*BATON, "batch", "my job.jsonl"]
    process = await asyncio.create_subprocess_exec(*arguments, stderr=subprocess.PIPE)
    assert (await process.stderr.readline()).startswith(b"Started batch_")
    process.send_signal(signal.SIGINT)
    _, said = await process.communicate()
    assert process.returncode == 130 and b"Traceback" not in said
    worker.allow()
    command = shlex.split(said.decode().partition("To come back to it: ")[2])
    assert (await batch(*command[2:])).status == 0
    assert ids_in(tmp_path / "my job.results.jsonl") == ["a"]


async def test_it_cancels_a_batch(cluster, tmp_path):
    worker, caller = cluster
    worker.allow(0)
    made = await start(caller.sdk, numbered(1))
    await reach(caller.sdk, made, lambda now: now.status == "in_progress")
    done = await batch(made.id, "--cancel")
    assert done.status == 1 and "status is cancelled" in done.err
    assert ids_in(tmp_path / f"{made.id}.errors.jsonl") == ["line-0"]


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["missing.jsonl"], "cannot read 'missing.jsonl'"),
        (["."], "is not a plain file"),
        (["a.jsonl", "--cancel"], "--cancel needs the id"),
        (["a.jsonl", "--gateway=ftp://host"], "--gateway must be a URL"),
    ],
)
def test_a_mistake_gets_one_line(arguments, words):
    done = baton("batch", *arguments)
    assert done.status == 2 and words in done.err and done.err.count("\n") == 1
