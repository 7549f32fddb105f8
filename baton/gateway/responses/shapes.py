"""Reads the nested values of a body, and names each by its path in an error."""

from collections.abc import Collection, Iterator
from typing import Any

from baton.gateway.http.errors import ApiError, invalid, shortened
from baton.gateway.http.fields import Json

NOTHING_STORED = "Baton stores nothing, so send all of the conversation in input"


class Node:
    """A JSON object at a path. Null is the same as absent. Its methods raise ApiError."""

    __slots__ = ("path", "values")

    def __init__(self, values: Json, path: str = "") -> None:
        self.values = values
        self.path = path

    def name(self, field: str) -> str:
        return f"{self.path}.{field}" if self.path else field

    def get(self, field: str) -> Any:
        return self.values.get(field)

    def optional_text(self, field: str) -> str | None:
        return None if self.get(field) is None else self.text(field)

    def text(self, field: str) -> str:
        if not isinstance(value := self.get(field), str):
            raise invalid(self.name(field), "must be a string")
        return value

    def flag(self, field: str) -> bool | None:
        if not isinstance(value := self.get(field), bool | None):
            raise invalid(self.name(field), "must be true or false")
        return value

    def choice(self, field: str, options: Collection[str], default: str = "") -> str:
        """Without a `default`, it must be given."""
        value = default if self.get(field) is None else self.get(field)
        if not (isinstance(value, str) and value in options):
            raise invalid(self.name(field), f"must be one of {', '.join(options)}")
        return value

    def optional_choice(self, field: str, options: Collection[str]) -> str | None:
        return None if self.get(field) is None else self.choice(field, options)

    def child(self, field: str) -> "Node":
        """An empty object, if it is absent."""
        value = self.get(field)
        return _node({} if value is None else value, self.name(field))

    def children(self, field: str) -> Iterator["Node"]:
        if not isinstance(values := self.get(field), list | None):
            raise invalid(self.name(field), "must be a list")
        for index, value in enumerate(values or ()):
            yield _node(value, f"{self.name(field)}[{index}]")

    def unsupported(self, field: str, advice: str) -> ApiError:
        name = self.name(shortened(field))
        message = f"{name} is not supported: {advice}"
        return ApiError(400, "unsupported_parameter", message, param=name)

    def unsupported_type(self, advice: str) -> ApiError:
        name, kind = self.name("type"), shortened(self.text("type"))
        message = f"{name} {kind!r} is not supported: {advice}"
        return ApiError(400, "unsupported_parameter", message, param=name)


def _node(value: object, path: str) -> Node:
    if not isinstance(value, dict):
        raise invalid(path, "must be an object")
    return Node(value, path)


def without_nulls(values: Json) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
