"""Writes the reference in docs/configuration.md, and the list of keys that a YAML file may have.

Usage: generate_settings_reference.py [PAGE KEYS]
"""

import dataclasses
import sys
import typing
from collections.abc import Iterator
from pathlib import Path

from baton.cli.flags import CONFIG_KEYS, Flag, Group, groups_of
from baton.config.settings import Settings
from baton_cli import commands

PAGE = Path(__file__).resolve().parents[1] / "docs" / "configuration.md"
MARKER = "<!-- `make docs` writes the rest of this page from the settings classes. -->\n"


def reference() -> Iterator[str]:
    users: dict[type[Settings], dict[str, Group]] = {}
    for command in commands.SUMMARIES:
        for group in groups_of(commands.load(command)).values():
            users.setdefault(group.settings, {})[command] = group
    for settings, groups in users.items():
        yield f"\n### {_title(settings)} settings\n"
        yield "For " + ", ".join(_user(name, group) for name, group in groups.items()) + ".\n"
        flags = Group(settings).flags()
        if base := next((base for base in settings.__mro__[1:] if base in users), None):
            yield f"They are the {_title(base)} settings, with these added or changed.\n"
            flags = [flag for flag in flags if flag not in Group(base).flags()]
        yield from _table("Flag", [(flag.spelling, flag) for flag in flags])
        if nested := list(_nested(settings, "")):
            yield "\nIn the YAML file only:\n"
            yield from _table("Key", nested)


def config_keys() -> list[str]:
    groups = (g for name in commands.SUMMARIES for g in groups_of(commands.load(name)).values())
    return sorted({key for group in groups for key in group.names()})


def _title(settings: type[Settings]) -> str:
    return settings.__name__.removesuffix("Settings")


def _user(command: str, group: Group) -> str:
    taken = [flag.spelling for flag in group.flags()]
    left_out = [f.spelling for f in Group(group.settings).flags() if f.spelling not in taken]
    if not left_out:
        return f"`baton {command}`"
    if not taken:  # it takes only keys that have no flag
        return f"`baton {command}` (only {', '.join(f'`{name}`' for name in group.names())})"
    word, listed = ("only", taken) if len(taken) <= len(left_out) else ("without", left_out)
    return f"`baton {command}` ({word} {', '.join(f'`{flag}`' for flag in listed)})"


def _nested(settings: type[Settings], prefix: str) -> Iterator[tuple[str, Flag]]:
    """The options of each mapping of settings, under keys such as `tenants.NAME.weight`."""
    hints = typing.get_type_hints(settings)
    for field in dataclasses.fields(settings):
        key, inner = (*typing.get_args(hints[field.name]), None, None)[:2]
        if isinstance(inner, type) and issubclass(inner, Settings):
            path = f"{prefix}{field.name}.{'N' if key is int else 'NAME'}."
            yield from ((path + flag.name, flag) for flag in Group(inner).flags())
            yield from _nested(inner, path)


def _table(heading: str, rows: list[tuple[str, Flag]]) -> Iterator[str]:
    yield f"| {heading} | Default | Meaning |\n|---|---|---|"
    for name, flag in rows:
        yield f"| `{name}` | {_default(flag)} | {_meaning(flag)} |"


def _default(flag: Flag) -> str:
    if flag.kind is bool:
        return "on" if flag.default else "off"
    return "" if flag.default in (None, "", ()) else f"`{flag.default}`"


def _meaning(flag: Flag) -> str:
    option = flag.option
    text = option.help.replace("|", "\\|")
    if option.choices:
        return f"{text} One of {', '.join(f'`{choice}`' for choice in option.choices)}."
    if option.minimum is not None and option.maximum is not None:
        return f"{text} From {option.minimum:,} to {option.maximum:,}."
    return f"{text} At least {option.minimum:,}." if option.minimum else text


if __name__ == "__main__":
    written = PAGE.read_text().partition(MARKER)[0]
    page, keys = map(Path, sys.argv[1:] or (PAGE, CONFIG_KEYS))
    page.write_text(written + MARKER + "\n".join(reference()) + "\n")
    keys.write_text("\n".join(config_keys()) + "\n")
