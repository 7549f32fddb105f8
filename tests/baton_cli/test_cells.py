"""`status`, `top` and `explain` over two real schedulers, and a third that is down."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton_cli.cells import Poller
from baton_cli.local.machine import reserve_port
from tests.support.cluster import HOST, wait_until
from tests.support.commands import baton
from tests.support.rigs.server_rig import ask, serving


@pytest.fixture
async def rigs():
    async with serving() as first, serving() as second:
        for rig, name in ((first, "left"), (second, "right")):
            rig.address, rig.only_worker = f"{HOST}:{rig.port}", await rig.worker(name)
        yield first, second


@pytest.fixture
def down():
    return f"{HOST}:{reserve_port(HOST, 0)}"


async def run(*arguments, cells=()):
    return await asyncio.to_thread(baton, *arguments, *(f"--cell={cell}" for cell in cells))


@pytest.mark.parametrize("command", ["status", "top"])
async def test_each_worker_is_shown_in_its_cell_and_a_cell_that_is_down_is_named(
    rigs, down, command
):
    cells = [rigs[0].address, down, rigs[1].address]
    done = await run(command, cells=cells)
    _, left, right = done.out.split("echo in cell ")
    assert left.startswith(cells[0]) and "left" in left
    assert right.startswith(cells[2]) and "right" in right
    assert done.status == 0 and f"Cell {down} is left out: UNAVAILABLE" in done.out
    seen = {
        each["cell"]: each for each in (await run(command, "--json", cells=cells)).json()["cells"]
    }
    assert "no scheduler answers" in seen[down]["error"]
    cluster = seen[cells[2]].get("cluster", seen[cells[2]])
    assert cluster["models"][0]["workers"][0]["name"] == "right"


async def test_explain_finds_a_request_in_any_cell_and_the_slowest_of_all(rigs):
    cells = [rig.address for rig in rigs]
    rigs[1].only_worker.allow(0)
    await rigs[1].many().open(ask("ab", request_id="stuck"))
    await rigs[0].many().run(ask("ab", max_tokens=1, request_id="quick"))
    found = (await run("explain", "quick", cells=cells)).out
    assert f"arrived in cell {cells[0]} at" in found and cells[1] not in found
    for by in ("ttft", "duration"):
        slowest = (await run("explain", "--slowest", "--count=1", f"--by={by}", cells=cells)).out
        assert slowest.startswith("stuck") and cells[1] in slowest and "quick" not in slowest
    missing = await run("explain", "nobody", cells=cells)
    assert missing.status == 1 and missing.err.count("NOT_FOUND") == 2


async def test_a_flag_beats_a_variable_and_a_variable_the_file(rigs, tmp_path, monkeypatch):
    async def names(*flags):
        out = (await run("status", *flags)).out
        return [name for name in ("left", "right") if name in out]

    left, right = (rig.address for rig in rigs)
    (tmp_path / "baton.yaml").write_text(json.dumps({"scheduler": left, "cell": [left, right]}))
    monkeypatch.setenv("BATON_CONFIG", str(tmp_path / "baton.yaml"))
    assert await names() == ["left", "right"]
    monkeypatch.setenv("BATON_SCHEDULER", left)
    assert await names() == ["left"]
    monkeypatch.setenv("BATON_CELL", json.dumps([right]))
    assert await names() == ["right"]
    assert await names(f"--scheduler={left}") == ["left"]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--cell=localhost:1", "--scheduler=localhost:2"], "either --cell or --scheduler"),
        (["--cell=localhost:1", "--cell=localhost:1"], "names localhost:1 twice"),
        (["--cell="], "is empty"),
        (["--cell=http://localhost:1"], "leave out http://"),
    ],
)
def test_a_list_that_cannot_work_is_refused(flags, complaint):
    done = baton("status", *flags)
    assert done.status == 2 and complaint in done.err


def test_a_slow_cell_holds_up_no_look_at_the_others():
    slow, quick = threading.Event(), threading.Event()
    quick.set()
    with ThreadPoolExecutor(2) as threads:
        poller = Poller({"slow": slow, "quick": quick}, threads, threading.Event.wait)
        assert wait_until(lambda: poller.poll(0.01).values) == {"quick": True}
        slow.set()
        wait_until(lambda: list(poller.poll(0.01).values) == ["slow", "quick"])
