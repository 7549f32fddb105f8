"""The folder of results. It is whole after each one, so a run may be cut off at any time."""

import contextlib
import json
from pathlib import Path

from benchmarks.gpu import report


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.log = folder / "log.txt"
        self._figures = folder / "figures.jsonl"

    def add(self, run: float, job: str, figures: report.Figures) -> None:
        with self._figures.open("a") as file:
            print(json.dumps({"run": run, "job": job, **figures}), file=file)
        (self.folder / "report.md").write_text(report.render(self.read()))

    def read(self) -> dict[float, report.Run]:
        """Each run's figures, by the time at which it began."""
        runs: dict[float, report.Run] = {}
        for line in self._figures.read_text().splitlines():
            with contextlib.suppress(ValueError):  # a line that a kill cut short
                figures = json.loads(line)
                run = runs.setdefault(figures.pop("run"), {})
                run.setdefault(figures.pop("job"), {}).update(figures)
        return runs
