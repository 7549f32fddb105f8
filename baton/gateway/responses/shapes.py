"""The nested objects of a Responses request."""

from collections.abc import Collection
from typing import Any

from baton.gateway.http import nodes
from baton.gateway.http.errors import ApiError, shortened
from baton.gateway.http.fields import Json

SEND_OR_CHAIN = "send the earlier items in input, or set previous_response_id"


class Node(nodes.Node):
    """A response repeats its request's settings, so what was left out is told apart."""

    __slots__ = ()

    def optional_text(self, field: str) -> str | None:
        return self.text(field) if self.has(field) else None

    def optional_flag(self, field: str) -> bool | None:
        return self.flag(field) if self.has(field) else None

    def optional_choice(self, field: str, options: Collection[str]) -> str | None:
        return self.one_of(field, options) if self.has(field) else None

    def unsupported(self, field: str, advice: str) -> ApiError:
        name = self.path_of(shortened(field))
        message = f"{name} is not supported: {advice}"
        return ApiError(400, "unsupported_parameter", message, param=name)

    def unsupported_type(self, advice: str) -> ApiError:
        name, kind = self.path_of("type"), shortened(self.text("type"))
        message = f"{name} {kind!r} is not supported: {advice}"
        return ApiError(400, "unsupported_parameter", message, param=name)


def without_nulls(values: Json) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
