"""The doctor's findings, as text and as JSON. Neither holds a key."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from baton.cli.terminal import one_line
from worker_runtime.fast_paths import FastPath, parse_fast_paths
from worker_runtime.models.checks.verdict import Outcome, Verdict

_FAULTS = (Outcome.WRONG, Outcome.FAILED, Outcome.CRASHED, Outcome.HUNG)
_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$")
_LEAST_SECRET = 4  # characters. Shorter ones would blank out ordinary words.
_URL_USER = re.compile(r"(?<=://)[^/\s]+@")


@dataclass
class Report:
    machine: dict[str, str]
    asked_paths: str
    model_name: str | None
    device: str | None = None
    plain: Verdict = field(default=Verdict(Outcome.LEFT_OUT))
    fast_paths: dict[FastPath, Verdict] = field(default_factory=dict)
    model: Verdict | None = None
    notes: list[str] = field(default_factory=list)

    def serves(self) -> bool:
        return not any(each and each.outcome in _FAULTS for each in (self.plain, self.model))

    def flag(self) -> str:
        """What was asked for, less what is faulty."""
        asked = parse_fast_paths(self.asked_paths)
        faulty = [p for p, v in self.fast_paths.items() if p in asked and v.outcome in _FAULTS]
        return ",".join([self.asked_paths, *(f"-{path}" for path in faulty)])

    def conclusion(self) -> str:
        if self.plain.outcome is not Outcome.OK:
            return "No real model can be served like this. The toy model still serves: --model toy"
        if not self.serves():
            return "This machine can serve, but not that model."
        return f"This machine can serve, with --fast-paths {self.flag()}"

    def as_json(self) -> dict[str, Any]:
        def verdict(of: Verdict) -> dict[str, str]:
            return {"outcome": of.outcome, "detail": _shown(of.detail)}

        return {
            "serves": self.serves(),
            "machine": {name: _shown(value) for name, value in self.machine.items()},
            "device": self.device,
            "plain_torch": verdict(self.plain),
            "fast_paths": {path: verdict(found) for path, found in self.fast_paths.items()},
            "fast_paths_flag": self.flag(),
            "model": self.model and {"name": _shown(self.model_name or ""), **verdict(self.model)},
            "notes": list(map(_shown, self.notes)),
            "conclusion": self.conclusion(),
        }

    def as_text(self) -> str:
        sections: list[list[tuple[str, object]]] = [
            [*self.machine.items(), ("device", self.device or "none")],
            [("plain torch", self.plain), *self.fast_paths.items()],
            [("model", f"{self.model_name}: {self.model}")] if self.model else [],
            [("note", note) for note in self.notes],
        ]
        width = max(len(name) for rows in sections for name, _ in rows)
        tables = [
            "\n".join(f"{name:{width}}  {_shown(str(value))}" for name, value in rows)
            for rows in sections
            if rows
        ]
        return "\n\n".join([*tables, self.conclusion()])


def _shown(text: str) -> str:
    """A library's error may quote a header or a URL."""
    secrets = [value.strip() for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _LEAST_SECRET:
            text = text.replace(secret, "***")
    return one_line(_URL_USER.sub("***@", text))
