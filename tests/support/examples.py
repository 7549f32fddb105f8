"""Builds the examples in other languages as their manual says, in a copy of the tree."""

import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / "build/tools"
NODE_MODULES = TOOLS / "languages/node_modules"

# Unoptimized, gRPC compiles in two thirds of the time.
_GO_ROOTS = ("google.golang.org", "golang.org", "github.com", "baton")
_COMMANDS = {
    "node": ["npm", "run", "generate"],
    "go": ["./build.sh", *(f"-gcflags={root}/...=-N -l -dwarf=false" for root in _GO_ROOTS)],
    "cpp": ["./build.sh"],
}


def tool(path: Path) -> Path:
    assert path.exists(), f"{path} is missing; run `make tools`"
    return path


def build(language: str, folder: Path) -> Path:
    """Returns the example's folder in the copy."""
    here = folder / "examples" / language
    built = shutil.ignore_patterns("build", "gen", "node_modules")
    shutil.copytree(ROOT / "examples" / language, here, ignore=built)
    shutil.copytree(ROOT / "protos", folder / "protos")
    if language == "node":
        (here / "node_modules").symlink_to(tool(NODE_MODULES))
    env = os.environ | {"GOCACHE": str(TOOLS / "languages/go-cache")}
    done = subprocess.run(_COMMANDS[language], cwd=here, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return here
