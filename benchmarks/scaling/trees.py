"""Runs a probe, which is a function of probes.py, on today's core or on the release's."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tests.compatibility import release

TODAY = release.ROOT


@contextmanager
def released_tree() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield release.extract(Path(folder))


def measure(tree: Path, probe: Callable[..., Any], *arguments: object) -> Any:
    """In a new process. What the tree lacks of `benchmarks` comes from today's."""
    call = json.dumps([probe.__name__, *arguments])
    command = [sys.executable, "-m", probe.__module__, call]
    env = os.environ | release.importing(tree, TODAY)
    return json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)
