import sys
from dataclasses import dataclass
from typing import Annotated

import typer

from baton.cli.flags import Without
from baton.config.settings import Settings, option
from baton_cli.views.output import print_json
from worker_runtime.doctor.examination import examine
from worker_runtime.settings import ModelSettings


@dataclass(frozen=True, kw_only=True)
class DoctorSettings(Settings):
    """What `doctor` checks, and how it reports."""

    model: str | None = option(
        None, "Check on this model's shape, and then load it, which downloads its weights."
    )
    json: bool = option(False, "Print JSON.")


def run(doctor: DoctorSettings, worker: Annotated[ModelSettings, Without("model")]) -> None:
    report = examine(worker, doctor.model, lambda stage: print(stage, file=sys.stderr))
    if doctor.json:
        print_json(report.as_json())
    else:
        print(report.as_text())
    raise typer.Exit(0 if report.serves() else 1)
