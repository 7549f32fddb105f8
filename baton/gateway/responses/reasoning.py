"""Carries reasoning from one response to the next request, with nothing stored."""

import base64

from baton.gateway.http.errors import invalid
from baton.gateway.responses.shapes import Node

_PREFIX = "baton.v1."


def encode(text: str) -> str:
    """For `encrypted_content`. It needs no key, since the caller is sent the text anyway."""
    return _PREFIX + base64.b64encode(text.encode(errors="replace")).decode()


def read(item: Node) -> str:
    """The fullest text that an input item has. Another provider's `encrypted_content` has none."""
    encoded = item.optional_text("encrypted_content") or ""
    if not encoded.startswith(_PREFIX):
        return _joined(item, "content") or _joined(item, "summary")
    try:
        return base64.b64decode(encoded.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        problem = "is damaged: send it as it came, or leave it out"
        raise invalid(item.path_of("encrypted_content"), problem) from None


def _joined(item: Node, field: str) -> str:
    return "\n\n".join(part.text("text") for part in item.children(field))
