"""The form of a report's runs. Each function raises Violation."""

from array import array
from collections.abc import Iterator

from baton.conformance.results import Violation
from baton.conformance.state.epoch import EpochState
from baton.v1 import worker_pb2 as pb


def tokens_in_runs(epoch: EpochState, report: pb.Report) -> Iterator[tuple[int, int]]:
    """Each token with its attempt, in the order of the report."""
    if report.runs:
        _check_allowed(epoch, sum(run.steps for run in report.runs))
    for run in report.runs:
        attempts, token_ids = unpack(run)
        for index, token in enumerate(token_ids):
            yield attempts[index // run.steps], token


def unpack(run: pb.DecodeRun) -> tuple[list[int], list[int]]:
    """Its attempts and its token ids."""
    if len(run.attempts) % 8 or len(run.token_ids) % 4:
        raise Violation(
            f"A run has {len(run.attempts)} bytes of attempts and {len(run.token_ids)} of "
            "token_ids. An attempt takes 8 bytes and a token 4, little-endian."
        )
    attempts, token_ids = array("Q", run.attempts).tolist(), array("i", run.token_ids).tolist()
    if not 0 < len(attempts) * run.steps == len(token_ids):
        raise Violation(
            f"A run has {len(attempts)} attempts, {run.steps} steps and {len(token_ids)} "
            "token_ids. Give each attempt a token for each step, and send no empty run."
        )
    if len(set(attempts)) < len(attempts):
        raise Violation("A run names an attempt twice. Name it once, and count its `steps`.")
    return attempts, token_ids


def _check_allowed(epoch: EpochState, steps: int) -> None:
    if epoch.hello.abilities.self_paced:
        raise Violation("It reported `runs`, and is self-paced. Use `attempts` and `token_ids`.")
    if not epoch.report_steps:
        raise Violation(
            "It reported `runs` after a Welcome whose `report_steps` was 0. Such a scheduler does "
            "not read them, so report each step by itself."
        )
    if steps > epoch.report_steps:
        raise Violation(
            f"A report has runs of {steps} steps, and Welcome's `report_steps` was "
            f"{epoch.report_steps}. Hold no more back, or grants cannot be renewed in time."
        )
