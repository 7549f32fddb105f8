"""Settings are frozen dataclasses whose fields describe themselves.

The command line, the environment, the YAML file and the reference in the docs are all made from
these fields, so a setting is declared once.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, TypeVar

T = TypeVar("T")


class SettingError(ValueError):
    """A setting has a value that cannot be used. The message names it."""


@dataclasses.dataclass(frozen=True)
class Option:
    help: str
    minimum: float | None = None
    maximum: float | None = None
    choices: Sequence[str] = ()

    def check(self, name: str, value: object) -> None:
        """`name` is what an error calls the value."""
        if self.choices and value not in self.choices:
            raise SettingError(f"{name} must be one of {', '.join(self.choices)}, not {value!r}")
        if not isinstance(value, int | float):
            return
        if isinstance(value, float) and not math.isfinite(value):
            raise SettingError(f"{name} must be a finite number, not {value}")
        if self.minimum is not None and value < self.minimum:
            raise SettingError(f"{name} must be at least {self.minimum}, not {value}")
        if self.maximum is not None and value > self.maximum:
            raise SettingError(f"{name} must be at most {self.maximum}, not {value}")


def option(
    default: T,
    help: str,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    choices: Sequence[str] = (),
) -> T:
    """Declares a dataclass field that is also a flag."""
    metadata = {"option": Option(help, minimum, maximum, choices)}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Base of every group of settings. An instance holds only valid values."""

    def __post_init__(self) -> None:
        for field, declared in self.options():
            declared.check("--" + field.name.replace("_", "-"), getattr(self, field.name))

    @classmethod
    def options(cls) -> list[tuple[dataclasses.Field[Any], Option]]:
        """The fields that are flags. Any others can come from the YAML file only."""
        return [(f, f.metadata["option"]) for f in dataclasses.fields(cls) if f.metadata]
