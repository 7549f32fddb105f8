"""Reads the nested objects of a request, and names a bad field by its path."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from baton.gateway.http.errors import ApiError, invalid, shortened
from baton.gateway.http.fields import Json


class Object(NamedTuple):
    """Its methods raise ApiError. Null is the same as absent."""

    fields: Json
    path: str = ""  # such as "messages.0.content.2"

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

    def child(self, name: str, default: Json | None = None) -> "Object":
        return Object(self._read(name, dict, "an object", default), self.path_of(name))

    def children(self, name: str) -> Iterator["Object"]:
        path = self.path_of(name)
        for index, item in enumerate(self._read(name, list, "a list of objects", [])):
            if not isinstance(item, dict):
                raise invalid(f"{path}.{index}", "must be an object")
            yield Object(item, f"{path}.{index}")

    def blocks(self, name: str) -> list["Object"]:
        """A string stands for one text block."""
        content = self._read(name, (str, list), "a string or a list of content blocks", [])
        if isinstance(content, str):
            return [Object({"type": "text", "text": content}, self.path_of(name))]
        return list(self.children(name))

    def unsupported(self, name: str, reason: str) -> ApiError:
        value, path = self.fields.get(name), self.path_of(name)
        subject = f"{path} {shortened(value)!r}" if isinstance(value, str) else path
        message = f"{subject} is not supported: {reason}"
        return ApiError(400, "unsupported_parameter", message, param=path)

    def _read(self, name: str, kind: type | tuple[type, ...], wanted: str, default: Any) -> Any:
        value = self.fields.get(name)
        if isinstance(value, kind):
            return value
        if value is None and default is not None:
            return default
        raise invalid(self.path_of(name), f"must be {wanted}")
