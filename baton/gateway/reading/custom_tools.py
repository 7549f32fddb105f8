"""A custom tool takes free text. A model knows only functions, so it sees one with one argument."""

import json
from typing import Any

from baton.gateway.http import fields
from baton.gateway.http.errors import ApiError, invalid
from baton.gateway.http.fields import Json
from baton.gateway.reading import lark

_ARGUMENT = "input"
_MAX_LARK_CHARS = 2**14  # of all tools together, since they may be rewritten on the event loop


class CustomTools:
    """Those of one request."""

    def __init__(self, has_grammars: bool) -> None:
        """Without grammars, the model is shown a tool's format but not held to it."""
        self._has_grammars = has_grammars
        self._lark_chars = 0

    def as_function(
        self, name: str, description: str, grammar: Json | None, path: str
    ) -> dict[str, Any]:
        """`grammar` has a `syntax` and a `definition`, and is at `path`. Raises ApiError."""
        argument = {"type": "string", "description": "The tool's input, as plain text."}
        function: dict[str, Any] = {"name": name, "description": description or None}
        function["parameters"] = {
            "type": "object",
            "properties": {_ARGUMENT: argument},
            "required": [_ARGUMENT],
            "additionalProperties": False,
        }
        if grammar is not None:
            try:
                pattern = self._pattern(grammar)
            except ApiError as error:
                raise fields.inside(path, error) from None
            shown = f"{grammar['syntax']} grammar:\n{grammar['definition']}"
            argument["description"] += f" It must match this {shown}"
            if pattern and self._has_grammars:
                argument["pattern"], function["strict"] = f"^(?:{pattern})$", True
        return {key: value for key, value in function.items() if value is not None}

    def _pattern(self, grammar: Json) -> str | None:
        if (syntax := grammar.get("syntax")) not in ("lark", "regex"):
            raise invalid("syntax", "must be one of lark, regex")
        if not isinstance(definition := grammar.get("definition"), str):
            raise invalid("definition", "must be a string")
        if syntax == "regex":
            return definition
        self._lark_chars += len(definition)
        try:
            return lark.to_regex(definition) if self._lark_chars <= _MAX_LARK_CHARS else None
        except ValueError as problem:
            raise invalid("definition", str(problem)) from None


def to_arguments(input: str) -> str:
    return json.dumps({_ARGUMENT: input}, ensure_ascii=False)


def to_input(arguments_json: str) -> str:
    """If the model wrote other arguments, the tool gets them as they are."""
    try:
        text = json.loads(arguments_json)[_ARGUMENT]
    except (ValueError, KeyError, TypeError, RecursionError):
        return arguments_json
    return text if isinstance(text, str) else arguments_json
