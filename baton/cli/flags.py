"""Gives a command its settings from flags, then the environment, then the YAML file.

A command is a function. Each parameter whose type is a Settings class becomes that class's flags,
and any other is left to Typer:

    def run(worker: Annotated[str, typer.Argument()], connection: ConnectionSettings) -> None: ...

`Annotated[WorkerSettings, Without("name")]` and `Only(...)` take a part of a class.
"""

import dataclasses
import inspect
import json
import os
import typing
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from baton.config.parsing import ConfigFile, parse_text, without_none
from baton.config.settings import Option, SettingError, Settings

# The keys of all commands, since one file may serve them all. `make docs` writes the list, so that
# no command has to import the others.
CONFIG_KEYS = Path(__file__).with_name("config_keys.txt")

_METAVARS = {int: "N", float: "X", Path: "PATH"}
_CONFIG = typer.Option("--config", metavar="FILE", help="A YAML file of settings.")


class Only:
    def __init__(self, *names: str) -> None:
        self.names = names

    def keeps(self, name: str) -> bool:
        return name in self.names


class Without(Only):
    def keeps(self, name: str) -> bool:
        return name not in self.names


@dataclasses.dataclass(frozen=True)
class Flag:
    """One setting. A field of type `tuple[T, ...]` is a flag that may be repeated."""

    name: str
    hint: Any
    default: Any
    option: Option

    @property
    def spelling(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return f"BATON_{self.name.upper()}"

    @property
    def repeats(self) -> bool:
        return typing.get_origin(self.hint) is tuple

    @property
    def kind(self) -> Any:
        return typing.get_args(self.hint)[0] if self.repeats else without_none(self.hint)

    def parameter(self) -> inspect.Parameter:
        """Typer gets the text as it is, so that all three sources are read by the same rules."""
        help = self.option.help
        if self.kind is bool:
            negation = "--no-" + self.spelling[2:]
            help += f"  [default: {'on' if self.default else 'off'}]"
            option = typer.Option(f"{self.spelling}/{negation}", help=help, show_default=False)
            return _keyword(self.name, Annotated[bool | None, option])
        if self.default not in (None, "", ()):
            help += f"  [default: {self.default}]"
        metavar = "|".join(self.option.choices) or _METAVARS.get(self.kind, "TEXT")
        option = typer.Option(self.spelling, metavar=metavar, help=help, show_default=False)
        text: Any = list[str] if self.repeats else str
        return _keyword(self.name, Annotated[text | None, option])

    def from_command_line(self, given: Any) -> Any:
        if self.repeats:
            return tuple(parse_text(self.kind, text, self.spelling) for text in given)
        return parse_text(self.kind, str(given), self.spelling)

    def from_variable(self, text: str) -> Any:
        if self.repeats:
            return tuple(parse_text(self.kind, item, self.variable) for item in _items(text))
        value = parse_text(self.kind, text, self.variable)
        self.option.check(self.variable, value)
        return value


@dataclasses.dataclass(frozen=True)
class Group:
    """The part of a Settings class that a command takes."""

    settings: type[Settings]
    part: Only = dataclasses.field(default_factory=Without)

    def names(self) -> list[str]:
        return [f.name for f in dataclasses.fields(self.settings) if self.part.keeps(f.name)]

    def flags(self) -> list[Flag]:
        hints = typing.get_type_hints(self.settings)
        return [
            Flag(field.name, hints[field.name], field.default, option)
            for field, option in self.settings.options()
            if self.part.keeps(field.name)
        ]

    def overridden(self, given: dict[str, Any]) -> set[str]:
        """The settings that a flag or a variable gives, whatever the file says."""
        return {f.name for f in self.flags() if _is_given(given[f.name]) or _variable(f.variable)}

    def resolve(self, given: dict[str, Any], file: ConfigFile | None) -> Settings:
        values = file.values(self.settings, self.names()) if file else {}
        for flag in self.flags():
            if _is_given(given[flag.name]):
                values[flag.name] = flag.from_command_line(given[flag.name])
            elif text := _variable(flag.variable):
                values[flag.name] = flag.from_variable(text)
        return self.settings(**values)


@dataclasses.dataclass(frozen=True, repr=False)
class Origin:
    """Where a command's settings came from, for one that outlives a change to the file."""

    file: ConfigFile | None
    groups: dict[str, Group]
    given: dict[str, Any]

    def from_file(self) -> set[str]:
        """The settings that are left to the file, or to their defaults."""
        groups = self.groups.values()
        return {name for g in groups for name in set(g.names()) - g.overridden(self.given)}

    def defaulted(self) -> set[str]:
        """The settings that nothing gives."""
        return self.from_file() - (self.file.keys() if self.file else set())

    def read_again(self) -> dict[str, Any]:
        """The command's Settings arguments, as they would be now. Raises SettingError."""
        file = _open_config(str(self.file.path) if self.file else None, self.groups)
        if file and self.file and self.file.keys() and not file.keys():
            raise SettingError(f"{file.path} is empty")
        return {name: group.resolve(self.given, file) for name, group in self.groups.items()}


def groups_of(run: Callable[..., None]) -> dict[str, Group]:
    """A command's Settings parameters, by name."""
    groups = {}
    for name, parameter in inspect.signature(run).parameters.items():
        hint = parameter.annotation
        kind, *extras = typing.get_args(hint) if typing.get_origin(hint) is Annotated else [hint]
        if isinstance(kind, type) and issubclass(kind, Settings):
            groups[name] = Group(kind, *extras)
    return groups


def with_flags(run: Callable[..., None]) -> Callable[..., None]:
    """What Typer calls. Parameters `config` and `origin` get the file and an Origin."""
    groups = groups_of(run)
    parameters = inspect.signature(run).parameters
    plain = [p for name, p in parameters.items() if name not in (*groups, "config", "origin")]
    # Two groups that declare the same name share the flag.
    flags = {flag.name: flag for group in groups.values() for flag in group.flags()}

    def command(**given: Any) -> None:
        file = _open_config(given["config"] or _variable("BATON_CONFIG"), groups)
        arguments = {parameter.name: given[parameter.name] for parameter in plain}
        arguments |= {name: group.resolve(given, file) for name, group in groups.items()}
        if "config" in parameters:
            arguments["config"] = file.path if file else None
        if "origin" in parameters:
            arguments["origin"] = Origin(file, groups, given)
        run(**arguments)

    declared = [
        *(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in plain),
        *(flag.parameter() for flag in flags.values()),
        _keyword("config", Annotated[str | None, _CONFIG]),
    ]
    command.__signature__ = inspect.Signature(declared)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in declared}
    return command


def as_variables(settings: Settings, left_out: Collection[str] = ()) -> Iterator[tuple[str, str]]:
    """The environment from which a command would read these settings."""
    for flag in Group(type(settings), Without(*left_out)).flags():
        if (value := getattr(settings, flag.name)) is not None:
            yield flag.variable, json.dumps(list(map(str, value))) if flag.repeats else str(value)


def _open_config(path: str | None, groups: dict[str, Group]) -> ConfigFile | None:
    if not path:
        return None
    file = ConfigFile(Path(path).expanduser())
    known = {name for group in groups.values() for name in group.names()}
    file.refuse_unknown(known | set(CONFIG_KEYS.read_text().split()))
    return file


def _is_given(value: Any) -> bool:
    return value not in (None, [], ())


def _variable(name: str) -> str | None:
    text = os.environ.get(name)
    # For a Service named baton, Kubernetes sets BATON_PORT=tcp://ADDRESS in every pod.
    return None if name.endswith("_PORT") and text and text.startswith("tcp://") else text


def _items(text: str) -> list[str]:
    """A variable holds a JSON list, or one item."""
    try:
        items = json.loads(text)
    except ValueError:
        return [text]
    return [str(item) for item in items] if isinstance(items, list) else [text]


def _keyword(name: str, annotation: Any) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=None, annotation=annotation)
