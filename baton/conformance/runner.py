"""Checks the rules in turn, each from a clean start."""

from collections.abc import AsyncIterator, Callable

from baton.config.settings import SettingError
from baton.conformance.launcher import Launcher
from baton.conformance.results import NotApplicable, Outcome, Result, Verdict, Violation
from baton.conformance.rules import HANDSHAKE, RULES, Rule
from baton.conformance.scheduler.harness import Harness
from baton.conformance.scheduler.listener import listen
from baton.conformance.scheduler.transcript import transcript_line
from baton.conformance.settings import ConformanceSettings
from baton.errors import StartupError
from baton.net.security import is_loopback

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
        harness, results = Harness(settings, listener, launcher), []
        try:
            await _await_worker(harness)
            async for result in _results(harness, rules):
                results.append(result)
                on_result(result)
        finally:
            if launcher:
                await launcher.stop()
    return Verdict(harness.hello.name, tuple(results))


def _chosen(names: tuple[str, ...]) -> list[Rule]:
    known = [rule.name for rule in RULES]
    if unknown := [name for name in names if name not in known]:
        raise SettingError(f"--rule must be one of {', '.join(known)}, not {unknown[0]!r}")
    return [rule for rule in RULES if not names or rule.name in names or rule in HANDSHAKE]


async def _await_worker(harness: Harness) -> None:
    address = harness.listener.address
    if harness.launcher:
        await harness.launcher.start(address)
    if instead := await harness.accept(harness.settings.wait_s):
        given = ", which it is given in BATON_SCHEDULER" * bool(harness.launcher)
        raise StartupError(f"the worker {instead}; it must attach to {address}{given}")


async def _results(harness: Harness, rules: list[Rule]) -> AsyncIterator[Result]:
    obstacle, failed = "", None
    for rule in rules:
        if failed and not obstacle:
            obstacle = await _recover(harness, failed)
        if obstacle:
            yield Result(rule.name, rule.statement, Outcome.NOT_RUN, obstacle)
            continue
        result = await _result(harness, rule)
        failed = rule if result.outcome is Outcome.FAILED else None
        yield result


async def _recover(harness: Harness, failed: Rule) -> str:
    """Only a new epoch is sure to undo a failure. Returns what stands in the way, if anything."""
    if failed.essential:
        return f"it builds on {failed.name}"
    try:
        await harness.reconnect()
    except Violation:
        return f"the worker did not attach again after {failed.name} failed"
    return ""


async def _result(harness: Harness, rule: Rule) -> Result:
    outcome, message = Outcome.PASSED, ""
    harness.transcript.clear()
    harness.arrivals.clear()
    try:
        try:
            await rule.check(harness)
        except NotApplicable as reason:
            outcome, message = Outcome.NOT_APPLICABLE, str(reason)
        for attempt in harness.epoch.live():
            await harness.release(attempt)
    except Violation as fault:
        lines = tuple(map(transcript_line, harness.transcript))
        return Result(rule.name, rule.statement, Outcome.FAILED, str(fault), lines)
    return Result(rule.name, rule.statement, outcome, message)
