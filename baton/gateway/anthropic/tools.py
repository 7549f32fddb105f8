"""Translates a request's tools, and its choice among them."""

import json
import re
from typing import Any

from baton.gateway.anthropic.objects import Object
from baton.gateway.http.errors import invalid, shortened

_CHOICES = {"auto": "auto", "any": "required", "none": "none", "tool": ""}
# The client runs these, but their schemas are not in the request: Anthropic's models know them.
_SCHEMALESS = re.compile(r"(bash|browser|computer|memory|text_editor)_")


class Tools:
    """The tools that the model is shown, as the conversation loads and withdraws them."""

    def __init__(self, request: Object) -> None:
        self._defined: dict[str, dict[str, Any]] = {}
        self._offered: dict[str, dict[str, Any]] = {}
        for tool in request.children("tools"):
            function = _function(tool)
            if (name := function["name"]) in self._defined:
                raise invalid(tool.path_of("name"), f"{shortened(name)!r} is used by two tools")
            self._defined[name] = function
            if not tool.flag("defer_loading"):
                self._offered[name] = function

    def load(self, reference: Object, field: str) -> str:
        """Offers the tool that the field names, after the others. Gives its name."""
        if (name := reference.text(field)) not in self._defined:
            raise invalid(reference.path_of(field), f"{shortened(name)!r} is not among the tools")
        self._offered[name] = self._defined[name]
        return name

    def add(self, tool: Object) -> None:
        if tool.one_of("type", ("tool_reference", "tool_definition")) == "tool_definition":
            tool = tool.child("definition")
            self._defined[tool.text("name")] = _function(tool)
        self.load(tool, "name")

    def remove(self, tool: Object) -> None:
        tool.one_of("type", ["tool_reference"])
        del self._offered[self.load(tool, "name")]

    def fields(self, choice: Object) -> dict[str, Any]:
        """Those of Chat Completions."""
        kind = choice.one_of("type", _CHOICES)
        chosen: Any = _CHOICES[kind]
        if kind == "tool":
            chosen = {"type": "function", "function": {"name": self.load(choice, "name")}}
        if not self._offered:
            if kind == "any":
                raise invalid("tool_choice", "'any' needs at least one tool")
            return {}
        tools = [{"type": "function", "function": each} for each in self._offered.values()]
        single = {"parallel_tool_calls": False} if choice.flag("disable_parallel_tool_use") else {}
        return {"tools": tools, "tool_choice": chosen} | single


def _function(tool: Object) -> dict[str, Any]:
    if (kind := tool.text("type", "custom")) != "custom":
        if _SCHEMALESS.match(kind):
            raise tool.unsupported("type", "define it as a custom tool, with an input_schema")
        raise tool.unsupported("type", "Baton runs no hosted tools, only those of the client")
    function: dict[str, Any] = {"name": tool.text("name")}
    if not function["name"]:
        raise invalid(tool.path_of("name"), "must not be empty")
    examples = (each.fields for each in tool.children("input_examples"))
    lines = [f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in examples]
    if tool.has("description") or lines:
        function["description"] = "\n".join([tool.text("description", ""), *lines])
    function["parameters"] = tool.child("input_schema").fields
    return function | ({"strict": True} if tool.flag("strict") else {})
