"""The release whose promises are kept, taken from git history. See docs/compatibility.md."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COMMIT = "24d74ca"


def extract(folder: Path, commit: str = COMMIT) -> Path:
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise LookupError(
            f"the release, commit {commit}, is not in this clone's history; "
            f"run `git fetch --unshallow` ({archive.stderr.decode().strip()})"
        )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def importing(*folders: Path) -> dict[str, str]:
    """Variables that make Python import from these folders, and not from its working directory."""
    return {"PYTHONPATH": os.pathsep.join(map(str, folders)), "PYTHONSAFEPATH": "1"}


def python(tree: Path, *arguments) -> str:
    """Runs Python on a source tree's packages, and returns what it printed."""
    command = [sys.executable, *map(str, arguments)]
    env = os.environ | importing(tree)
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
