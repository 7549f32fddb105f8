"""Reads settings from text and from a YAML file, as their type hints direct.

A YAML scalar is read as the text that it is, by the same rules as a flag. So `tenant: no` is a
name and `max_wait_s: 1e3` is a number, whatever YAML would guess.
"""

import contextlib
import dataclasses
import difflib
import re
import types
import typing
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml

from baton.config.settings import SettingError, Settings
from baton.encoding import decode

S = TypeVar("S", bound=Settings)

_Entries = dict[str, tuple[yaml.Node, yaml.Node]]  # the nodes of each key and of its value

_MAX_FILE_BYTES = 16 * 2**20
# An alias repeats a part of the file, so a few lines of aliases of aliases can stand for billions.
_MAX_REPEATED_VALUES = 200_000
_MAX_DIGITS = 40  # room for a seed of 128 bits. Far longer numbers overflow a float.
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "0"), False)
# To YAML, a key that begins with * or ! is the name of something, which its error would quote.
_UNDEFINED = re.compile(r"(undefined (?:alias|tag handle)) .*")
_QUOTE_IT = r"\1; put a value that begins with * or ! in quotes"
_KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number"}


def without_none(hint: Any) -> Any:
    """T, for both T and `T | None`."""
    if typing.get_origin(hint) not in (types.UnionType, typing.Union):
        return hint
    (kind,) = (arg for arg in typing.get_args(hint) if arg is not types.NoneType)
    return kind


def parse_text(kind: Any, text: str, name: str) -> Any:
    """Reads a bool, int, float, str or Path. `name` is what an error calls the value."""
    try:
        value = _BOOLEANS[text.strip().lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        raise SettingError(f"{name} must be {_KIND_NAMES[kind]}, not {text[:40]!r}") from None
    if kind is int and abs(value) >= 10**_MAX_DIGITS:
        raise SettingError(f"{name} must have at most {_MAX_DIGITS} digits, not {len(str(value))}")
    return value


class ConfigFile:
    """A YAML mapping from the names of settings, with dashes or underscores, to their values."""

    def __init__(self, path: Path) -> None:
        self.path = path
        data = self._read()
        self._max_values = len(data) + _MAX_REPEATED_VALUES
        with self._limited():
            self._root = self._entries(self._compose(data), "the file", dash="_")

    def keys(self) -> set[str]:
        return set(self._root)

    def refuse_unknown(self, known: Collection[str]) -> None:
        self._refuse_unknown(self._root, known, "")

    def values(self, group: type[Settings], names: Collection[str] | None = None) -> dict[str, Any]:
        """The file's values for the group's fields, or for those that are named."""
        wanted = {f.name for f in dataclasses.fields(group)} if names is None else names
        entries = {name: entry for name, entry in self._root.items() if name in wanted}
        with self._limited():
            return self._field_values(group, entries, "")

    def load(self, group: type[S]) -> S:
        """The group as the file alone sets it. Keys of other groups are ignored."""
        return group(**self.values(group))

    @contextlib.contextmanager
    def _limited(self) -> Iterator[None]:
        self._values_seen = 0
        try:
            yield
        except RecursionError:
            raise SettingError(
                f"{self.path}: it is nested too deeply, or includes itself"
            ) from None

    def _count(self, node: yaml.Node, values: int) -> None:
        self._values_seen += values
        if self._values_seen > self._max_values:
            problem = f"aliases repeat over {_MAX_REPEATED_VALUES:,} values; nest fewer of them"
            raise self._error(node, problem)

    def _read(self) -> bytes:
        try:
            with self.path.open("rb") as file:
                data = file.read(_MAX_FILE_BYTES + 1)
        except OSError as error:
            raise SettingError(f"cannot read {self.path}: {error.strerror}") from None
        if len(data) > _MAX_FILE_BYTES:
            raise SettingError(f"{self.path}: it is over {_MAX_FILE_BYTES // 2**20} MiB")
        return data

    def _compose(self, data: bytes) -> yaml.Node | None:
        try:
            text = decode(data)
            nodes = [n for n in yaml.compose_all(text, yaml.SafeLoader) if not _is_null(n)]
        except (UnicodeError, yaml.reader.ReaderError):
            raise SettingError(f"{self.path}: it is not plain text; save it as UTF-8") from None
        except (ValueError, OverflowError):
            raise SettingError(f"{self.path}: a \\U escape names no character") from None
        except yaml.MarkedYAMLError as error:
            # Not str(error), which quotes the line, and the line may hold a key.
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            problem = f"not valid YAML: {_UNDEFINED.sub(_QUOTE_IT, error.problem or '')}"
            if (at := text.find("\N{NO-BREAK SPACE}")) >= 0:
                other = text.count("\n", 0, at) + 1
                problem += f" (line {other} has a no-break space, which is no space to YAML)"
            raise SettingError(f"{self.path}:{line}: {problem}") from None
        if len(nodes) > 1:
            raise self._error(nodes[1], "a second YAML document starts here; keep to one")
        return nodes[0] if nodes else None

    def _convert(self, hint: Any, node: yaml.Node, name: str) -> Any:
        self._count(node, 1)
        kind = without_none(hint)
        if _is_null(node) and kind is not hint:
            return None
        origin, args = typing.get_origin(kind), typing.get_args(kind)
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            return self._dataclass(kind, node, name)
        if origin in (dict, Mapping):
            return self._mapping(args[0], args[1], node, name)
        if origin in (list, tuple, frozenset, Sequence):
            items = node.value if isinstance(node, yaml.SequenceNode) else [node]
            values = [self._convert(args[0], item, name) for item in items if not _is_null(item)]
            return (tuple if origin is Sequence else origin)(values)
        if _is_null(node):
            raise self._error(node, f"{name} has no value; give one, or remove the line")
        if not isinstance(node, yaml.ScalarNode):
            found = "list" if isinstance(node, yaml.SequenceNode) else "mapping"
            raise self._error(node, f"{name} must be one value, not a {found}")
        try:
            return parse_text(kind, node.value, name)
        except SettingError as error:
            raise self._error(node, str(error)) from None

    def _mapping(self, key_hint: Any, hint: Any, node: yaml.Node, name: str) -> dict[Any, Any]:
        mapping = {}
        for text, (key_node, value) in self._entries(node, name).items():
            key = self._convert(key_hint, key_node, f"a key of {name}")
            if key in mapping:
                raise self._error(key_node, f"{name} has the key {key!r} twice")
            mapping[key] = self._convert(hint, value, f"{name}.{text}")
        return mapping

    def _dataclass(self, kind: type, node: yaml.Node, name: str) -> Any:
        entries = self._entries(node, name, dash="_")
        fields = dataclasses.fields(kind)
        self._refuse_unknown(entries, [field.name for field in fields], f" in {name}")
        for field in fields:
            required = field.default is field.default_factory is dataclasses.MISSING
            if required and field.name not in entries:
                raise self._error(node, f"{name} needs the key {field.name}")
        values = self._field_values(kind, entries, f"{name}.")
        try:
            return kind(**values)
        except ValueError as error:
            raise self._error(node, f"{name}: {error}") from None

    def _field_values(self, kind: type, entries: _Entries, prefix: str) -> dict[str, Any]:
        hints = typing.get_type_hints(kind)
        options = {field.name: field.metadata.get("option") for field in dataclasses.fields(kind)}
        values = {}
        for name, (_, node) in entries.items():
            values[name] = self._convert(hints[name], node, prefix + name)
            try:
                if option := options[name]:
                    option.check(prefix + name, values[name])
            except SettingError as error:
                raise self._error(node, str(error)) from None
        return values

    def _entries(self, node: yaml.Node | None, name: str, dash: str = "-") -> _Entries:
        if node is None or _is_null(node):
            return {}
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, f"{name} must be a mapping, with lines like `key: value`")
        merged: _Entries = {}
        own: _Entries = {}
        for key, value in node.value:
            if key.tag.endswith(":merge"):
                for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self._entries(base, name, dash) | merged
                    self._count(key, 1 + len(merged))
                continue
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, f"the keys of {name} must be plain names")
            text = key.value.replace("-", dash)
            if text in own:
                first = own[text][0].start_mark.line + 1
                raise self._error(key, f"{key.value!r} is also set on line {first}; keep one")
            own[text] = (key, value)
        return merged | own

    def _refuse_unknown(self, entries: _Entries, known: Collection[str], place: str) -> None:
        for name, (key, _) in entries.items():
            if name in known:
                continue
            if name.startswith("no_") and name[3:] in known:
                advice = f"write `{name[3:]}: false`"
            elif close := difflib.get_close_matches(name.lower(), known, n=1):
                advice = f"did you mean {close[0]}?"
            elif place:
                advice = f"the keys are {', '.join(known)}"
            else:
                advice = "the keys are the flags that `baton COMMAND --help` lists"
            shown = "(not shown, as it may be a secret)" if "key" in known else repr(key.value[:60])
            raise self._error(key, f"unknown key {shown}{place}; {advice}")

    def _error(self, node: yaml.Node, problem: str) -> SettingError:
        return SettingError(f"{self.path}:{node.start_mark.line + 1}: {problem}")


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")
