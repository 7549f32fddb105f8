"""Finds policies and scores that other packages register as entry points."""

from collections.abc import Iterable
from importlib.metadata import entry_points
from typing import Any

from baton.config.settings import SettingError


def load(group: str, flag: str, name: str, built_in: Iterable[str] = ()) -> Any:
    installed = entry_points(group=group)
    if name not in installed.names:
        known = (
            ", ".join([*built_in, *sorted(installed.names)]) or f"the plug-ins in {group} (none)"
        )
        raise SettingError(f"{flag} must be one of {known}, not {name!r}")
    try:
        return installed[name].load()
    except Exception as error:
        raise SettingError(f"{flag} {name} could not be loaded: {error!r}") from error
