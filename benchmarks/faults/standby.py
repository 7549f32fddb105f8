"""Strikes the leading scheduler under load, and measures the time until the standby serves.

It installs the chart, with its default timings and the toy model, on a real kube-apiserver, and
runs the pods' commands as processes. Run `make tools` first. The time is the longest gap in any
stream, as its client sees it. It exits with 1 if one reaches 15 s, or if any answer is not the
undisturbed one.
"""

import argparse
import asyncio
import sys
import tempfile
from functools import partial

from baton.client import AsyncClient
from tests.support.cluster import Part
from tests.support.kube.control_plane import ControlPlane
from tests.support.kube.release import Release
from tests.support.steady_load import SteadyLoad

FAULTS = {"SIGTERM": Part.stop, "SIGKILL": Part.kill, "SIGSTOP": Part.freeze}
MOST_PAUSE_S = 15
VALUES = {
    "model": "toy",
    "gateway": {"replicas": 0},
    "workers": {"gpu": "", "settings": {"toy_step_ms": 20}},
}


async def strike(release: Release, fault: str, streams: int) -> float:
    leader, _ = await asyncio.to_thread(release.roles)
    async with AsyncClient(release.address, api_key=release.key("tenant-default")) as client:
        await client.wait_ready(timeout_s=120)
        async with SteadyLoad(client, streams, answer_tokens=50) as load:
            pause_s = await load.pause_after_s(partial(FAULTS[fault], leader.part))
    print(f"{fault}: the longest pause was {pause_s:.1f} s, and {load.answers} answers were right")
    leader.part.restart()
    return pause_s


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=1, help="how often each fault strikes")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ControlPlane(folder) as plane:
        plane.add_namespace("standby")
        plane.install("standby", VALUES)
        with Release(plane, "standby", folder) as release:
            faults = [*FAULTS] * arguments.rounds
            pauses_s = [asyncio.run(strike(release, each, arguments.streams)) for each in faults]
    return int(max(pauses_s) >= MOST_PAUSE_S)


if __name__ == "__main__":
    sys.exit(main())
