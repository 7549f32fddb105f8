"""Reads the nested objects of a request, and names a bad field by its path."""

from collections.abc import Collection, Iterator
from typing import Any, Self

from baton.gateway.http.errors import invalid
from baton.gateway.http.fields import Json


class Node:
    """A JSON object at a path. Null is the same as absent. Its methods raise ApiError."""

    __slots__ = ("fields", "path")
    ITEM_PATH = "{}[{}]"  # from a list's path and an index

    def __init__(self, fields: Json, path: str = "") -> None:
        self.fields = fields
        self.path = path

    def get(self, name: str) -> Any:
        return self.fields.get(name)

    def path_of(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def has(self, name: str) -> bool:
        return self.fields.get(name) is not None

    def text(self, name: str, default: str | None = None) -> str:
        """It is required, unless it has a default."""
        return str(self._read(name, str, "a string", default))

    def flag(self, name: str) -> bool:
        return bool(self._read(name, bool, "true or false", False))

    def one_of(self, name: str, values: Collection[str], default: str | None = None) -> str:
        if default is not None and not self.has(name):
            return default
        if (value := self.text(name, "")) not in values:
            raise invalid(self.path_of(name), f"must be one of {', '.join(values)}")
        return value

    def child(self, name: str, default: Json | None = None) -> Self:
        return type(self)(self._read(name, dict, "an object", default), self.path_of(name))

    def children(self, name: str) -> Iterator[Self]:
        for index, item in enumerate(self._read(name, list, "a list of objects", [])):
            path = self.ITEM_PATH.format(self.path_of(name), index)
            if not isinstance(item, dict):
                raise invalid(path, "must be an object")
            yield type(self)(item, path)

    def _read(self, name: str, kind: type | tuple[type, ...], wanted: str, default: Any) -> Any:
        value = self.fields.get(name)
        if isinstance(value, kind):
            return value
        if value is None and default is not None:
            return default
        raise invalid(self.path_of(name), f"must be {wanted}")
