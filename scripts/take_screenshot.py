"""Preempts a request on a toy cluster, and saves a picture of its trace in Jaeger's UI.

    make tools && PYTHONPATH=. .venv/bin/python scripts/take_screenshot.py [FILE]

It needs Chromium.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.cluster import HOST, wait_until
from tests.support.contest import SERVICES, contest
from tests.support.jaeger import jaeger

USUAL_FILE = Path(__file__).parents[1] / "docs/images/preemption.png"
FLAGS = (
    *("--headless", "--disable-gpu", "--hide-scrollbars", "--no-first-run", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {HOST}",
    "--window-size=1400,1240",
    "--virtual-time-budget=15000",
)


def main() -> None:
    file = Path(sys.argv[1]).resolve() if len(sys.argv) > 1 else USUAL_FILE
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        sys.exit("Chromium is missing; on Debian, install the package chromium")
    with tempfile.TemporaryDirectory() as folder, jaeger(folder) as server:
        with contest(folder, server.env) as rig:
            rig.complete("Warm up.", 2)
            victim, _ = rig.preempt()

            def complete() -> bool:
                traces = server.api(f"traces/{victim.trace}")
                names = [span["operationName"] for trace in traces for span in trace["spans"]]
                services = {span.service for span in server.spans.get(victim.trace, ())}
                return services == SERVICES and names.count("worker.attempt") == 2

            wait_until(complete, "the trace")
        as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
        own = [f"--user-data-dir={folder}/profile", f"--screenshot={file}"]
        trace = server.wait_for(victim.trace)
        preemption = trace.below(trace.below(trace.only("baton.request")).only("baton.preemption"))
        # The last wait comes just before the swap back in.
        opened = (preemption.root.span_id, preemption.children[-2].span_id)
        page = f"{server.url}/trace/{victim.trace}?uiFind={'%20'.join(opened)}"
        subprocess.run([browser, *FLAGS, *as_root, *own, page], check=True, capture_output=True)
    print(f"wrote {file}")


if __name__ == "__main__":
    main()
