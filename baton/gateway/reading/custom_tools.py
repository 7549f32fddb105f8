"""A custom tool takes free text. A model knows only functions, so it sees one with one argument."""

import json
from typing import Any

from baton.gateway.http.fields import Json

_ARGUMENT = "input"


def as_function(name: str, description: str, format: Json | None = None) -> dict[str, Any]:
    """`format` has the `syntax` and the `definition` of a grammar, for the model to read."""
    about = "The tool's input, as plain text."
    if format:
        about += f" It must match this {format.get('syntax')} grammar:\n{format.get('definition')}"
    parameters = {
        "type": "object",
        "properties": {_ARGUMENT: {"type": "string", "description": about}},
        "required": [_ARGUMENT],
        "additionalProperties": False,
    }
    described = {"description": description} if description else {}
    return {"type": "function", "function": {"name": name, **described, "parameters": parameters}}


def to_arguments(input: str) -> str:
    return json.dumps({_ARGUMENT: input}, ensure_ascii=False)


def to_input(arguments_json: str) -> str:
    """If the model wrote other arguments, the tool gets them as they are."""
    try:
        text = json.loads(arguments_json)[_ARGUMENT]
    except (ValueError, KeyError, TypeError, RecursionError):
        return arguments_json
    return text if isinstance(text, str) else arguments_json
