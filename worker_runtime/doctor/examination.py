"""Runs the doctor's checks, and fills in its report."""

import importlib.util
from collections.abc import Callable
from dataclasses import replace

from worker_runtime.doctor.machine import describe_machine
from worker_runtime.doctor.report import Report
from worker_runtime.fast_paths import ON_CPU, ON_GPU, FastPath, FastPaths, parse_fast_paths
from worker_runtime.models.checks.case import STAND_IN, Case
from worker_runtime.models.checks.isolation import Child
from worker_runtime.models.checks.sequence import check_paths
from worker_runtime.models.checks.verdict import CheckError, Outcome, Verdict
from worker_runtime.settings import ModelSettings

Progress = Callable[[str], None]

_PROBES = "worker_runtime.doctor.probes"
_WORKER_MODULES = ("torch", "safetensors", "huggingface_hub")
_DOWNLOAD_S = 1800.0  # a file of weights reports nothing until it has arrived


def examine(settings: ModelSettings, model: str | None, progress: Progress) -> Report:
    """`model` takes the place of the one in `settings`. With none, nothing is downloaded."""
    report = Report(describe_machine(), settings.fast_paths, model)
    if model == "toy":
        report.model, model = Verdict(Outcome.OK, "it is built in, and needs no torch"), None
    if missing := [name for name in _WORKER_MODULES if not importlib.util.find_spec(name)]:
        cause = f"a real model needs {missing[0]}: install baton-scheduler[worker]"
        report.plain = Verdict(Outcome.NOT_APPLICABLE, cause)
        report.model = report.model if model is None else Verdict(Outcome.FAILED, cause)
        return report
    settings = settings if model is None else replace(settings, model=model)
    progress("checking plain torch")
    if case := _check_device(settings, model is not None, report):
        _check_paths(case, report, progress)
        if model is not None and report.model is None:
            progress("loading the model")
            _load(replace(settings, fast_paths=report.flag()), report)
    return report


def _check_device(settings: ModelSettings, has_model: bool, report: Report) -> Case | None:
    config, case = STAND_IN, None
    with Child(settings.fast_path_timeout_s) as child:
        try:
            config = child.call(f"{_PROBES}:find_config", settings) if has_model else config
        except CheckError as error:
            report.model = error.verdict
        try:
            case, report.device = child.call(f"{_PROBES}:find_device", settings, config)
            child.call("worker_runtime.models.gpu.checks:check_plain", case)
            report.plain = Verdict(Outcome.OK)
        except CheckError as error:
            report.plain, case = error.verdict, None
    report.notes += child.warnings
    return case


def _check_paths(case: Case, report: Report, progress: Progress) -> None:
    def check(path: FastPath, passed: FastPaths) -> str:
        progress(f"checking {path}")
        with Child(case.fast_path_timeout_s) as child:
            return str(child.call(f"{_PROBES}:check_path", case, path, passed))

    suited, other = (ON_CPU, "a GPU") if case.device == "cpu" else (ON_GPU, "a CPU")
    # By default even those outside auto, so that their users know whether they work.
    asked = suited if case.fast_paths == "auto" else parse_fast_paths(case.fast_paths)
    for path in FastPath:
        report.fast_paths[path] = (
            Verdict(Outcome.LEFT_OUT, "by --fast-paths")
            if path in suited
            else Verdict(Outcome.NOT_APPLICABLE, f"it is for {other}")
        )
    report.fast_paths.update(check_paths(asked & suited, check))


def _load(settings: ModelSettings, report: Report) -> None:
    with Child(max(_DOWNLOAD_S, settings.fast_path_timeout_s)) as child:
        try:
            report.model = Verdict(Outcome.OK, child.call(f"{_PROBES}:load", settings))
        except CheckError as error:
            report.model = error.verdict
    report.notes += [warning for warning in child.warnings if warning not in report.notes]
