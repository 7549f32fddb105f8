import tomllib
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Registers entry points as pip would: those given by group, or those of an example."""

    def install(groups=None, example=None):
        if example:
            project = tomllib.loads((EXAMPLES / example / "pyproject.toml").read_text())["project"]
            groups = project["entry-points"]
            monkeypatch.syspath_prepend(EXAMPLES / example)
        info = tmp_path / "plug-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Name: plug\nVersion: 1\n")
        lines = []
        for group, entry_points in groups.items():
            lines += [f"[{group}]", *(f"{name} = {to}" for name, to in entry_points.items())]
        (info / "entry_points.txt").write_text("\n".join(lines))
        monkeypatch.syspath_prepend(tmp_path)

    return install
