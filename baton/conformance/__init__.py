"""Plays the scheduler against a worker in any language, and says which rules it breaks."""

from baton.conformance.launcher import Command, Launcher
from baton.conformance.results import Outcome, Result, Verdict
from baton.conformance.rules import RULES
from baton.conformance.runner import check
from baton.conformance.settings import ConformanceSettings

__all__ = [
    "RULES",
    "Command",
    "ConformanceSettings",
    "Launcher",
    "Outcome",
    "Result",
    "Verdict",
    "check",
]
