"""The nested objects of a Messages request."""

from baton.gateway.http.errors import ApiError, shortened
from baton.gateway.http.nodes import Node


class Object(Node):
    __slots__ = ()
    ITEM_PATH = "{}.{}"  # as in "messages.0.content.2"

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
