"""Checks the rules in turn, each from a clean start."""

from collections.abc import AsyncIterator, Callable

from baton.conformance.launching import Launcher
from baton.conformance.listener import listen
from baton.conformance.results import Broken, NotApplicable, Outcome, Result, Verdict
from baton.conformance.rules import HANDSHAKE, RULES, Rule
from baton.conformance.settings import ConformanceSettings
from baton.conformance.trial import Trial
from baton.errors import StartupError
from baton.security import is_loopback
from baton.settings import SettingError

_SCHEDULER_PORT = 50051


async def check(
    settings: ConformanceSettings,
    launcher: Launcher | None = None,
    *,
    on_listening: Callable[[str], object] = lambda address: None,
    on_result: Callable[[Result], object] = lambda result: None,
) -> Verdict:
    """Checks the launcher's worker, or the first to attach. Raises StartupError if none does."""
    rules = _chosen(settings.rule)
    if not (settings.insecure or is_loopback(settings.host)):
        raise StartupError(
            f"cannot listen on {settings.host!r} with no credentials, as it is not loopback: "
            "change --host, or pass --insecure"
        )
    usual_port = 0 if launcher else _SCHEDULER_PORT
    port = usual_port if settings.port is None else settings.port
    async with listen(settings.host, port) as listener:
        on_listening(listener.address)
        trial, results = Trial(settings, listener, launcher), []
        try:
            await _await_worker(trial)
            async for result in _results(trial, rules):
                results.append(result)
                on_result(result)
        finally:
            if launcher:
                await launcher.stop()
    return Verdict(trial.hello.name, tuple(results))


def _chosen(names: tuple[str, ...]) -> list[Rule]:
    known = [rule.name for rule in RULES]
    if unknown := [name for name in names if name not in known]:
        raise SettingError(f"--rule must be one of {', '.join(known)}, not {unknown[0]!r}")
    return [rule for rule in RULES if not names or rule.name in names or rule in HANDSHAKE]


async def _await_worker(trial: Trial) -> None:
    address = trial.listener.address
    if trial.launcher:
        await trial.launcher.start(address)
    if instead := await trial.accept(trial.settings.wait_s):
        given = ", which it is given in BATON_SCHEDULER" * bool(trial.launcher)
        raise StartupError(f"the worker {instead}; it must attach to {address}{given}")


async def _results(trial: Trial, rules: list[Rule]) -> AsyncIterator[Result]:
    obstacle, failed = "", None
    for rule in rules:
        if failed and not obstacle:
            obstacle = await _start_afresh(trial, failed)
        if obstacle:
            yield Result(rule.name, rule.statement, Outcome.NOT_RUN, obstacle)
            continue
        result = await _result(trial, rule)
        failed = rule if result.outcome is Outcome.FAILED else None
        yield result


async def _start_afresh(trial: Trial, failed: Rule) -> str:
    """Only a new epoch is sure to undo a failure. Returns what stands in the way, if anything."""
    if failed.essential:
        return f"it builds on {failed.name}"
    try:
        await trial.cut()
    except Broken:
        return f"the worker did not attach again after {failed.name} failed"
    return ""


async def _result(trial: Trial, rule: Rule) -> Result:
    outcome, message = Outcome.PASSED, ""
    trial.transcript.clear()
    trial.beats.clear()
    try:
        try:
            await rule.check(trial)
        except NotApplicable as reason:
            outcome, message = Outcome.NOT_APPLICABLE, str(reason)
        for attempt in trial.books.live():
            await trial.release(attempt)
    except Broken as fault:
        lines = trial.transcript.lines()
        return Result(rule.name, rule.statement, Outcome.FAILED, str(fault), lines)
    return Result(rule.name, rule.statement, outcome, message)
