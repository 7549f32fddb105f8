"""Translates `tools` and `tool_choice`. To the model, every tool is a function with a flat name."""

from itertools import islice
from typing import Any, NamedTuple

from baton.gateway.http.errors import invalid, shortened
from baton.gateway.reading.custom_tools import CustomTools
from baton.gateway.responses.shapes import Node, without_nulls
from baton.gateway.responses.strict import has_strict_form
from baton.text.prompts import MAX_TOOLS

_ONLY_OWN_TOOLS = "Baton hosts no tools and has none built in, so use function and custom tools"
_MAX_UNASKED_CHARS = 2**15  # of schemas made strict by default: far below what a grammar may have
_MODES = ("auto", "required")


class ToolName(NamedTuple):
    """A tool as its caller knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Toolbox:
    """The tools of one request. Its methods raise ApiError."""

    def __init__(self, has_grammars: bool) -> None:
        self.functions: list[dict[str, Any]] = []  # as Chat Completions takes them
        self.names: dict[str, ToolName] = {}  # by flat name
        self._has_grammars = has_grammars
        self._namespaces: dict[str | None, list[str]] = {}  # the flat names in each
        self._custom = CustomTools(has_grammars)
        self._unasked_chars = 0

    def add_all(self, owner: Node) -> list[dict[str, Any]]:
        """Adds its `tools`, and gives them as a response shows them."""
        return [
            self._add_namespace(tool) if tool.get("type") == "namespace" else self._add(tool, None)
            for tool in owner.children("tools")
        ]

    def read_choice(self, body: Node) -> str | dict[str, Any]:
        """As Chat Completions takes it."""
        if not isinstance(body.get("tool_choice"), dict):
            mode = body.one_of("tool_choice", ("none", *_MODES), "auto")
            if mode == "required" and not self.functions:
                raise invalid("tool_choice", "is 'required', but there are no tools")
            return mode
        choice = body.child("tool_choice")
        if choice.text("type") != "allowed_tools":
            return _function(self._find(choice))
        references = [*islice(choice.children("tools"), MAX_TOOLS + 1)]
        if len(references) > MAX_TOOLS:
            raise invalid(choice.path_of("tools"), f"is over the limit of {MAX_TOOLS:,} tools")
        names = dict.fromkeys(name for tool in references for name in self._find_all(tool))
        if not names:
            raise invalid(choice.path_of("tools"), "must name at least one tool")
        allowed = {"mode": choice.one_of("mode", _MODES), "tools": [*map(_function, names)]}
        return {"type": "allowed_tools", "allowed_tools": allowed}

    def _add_namespace(self, group: Node) -> dict[str, Any]:
        name, description = group.text("name"), group.optional_text("description") or ""
        tools = [self._add(tool, name) for tool in group.children("tools")]
        if tools and description:  # once, since it may be long
            first = self.functions[-len(tools)]["function"]
            about = f"About the tools named {flat_name(name, '*')}: {description}"
            first["description"] = f"{first.get('description') or ''}\n\n{about}".lstrip()
        return {"type": "namespace", "name": name, "description": description, "tools": tools}

    def _add(self, tool: Node, namespace: str | None) -> dict[str, Any]:
        if (kind := tool.text("type")) not in ("function", "custom"):
            raise tool.unsupported_type(_ONLY_OWN_TOOLS)
        if len(self.names) == MAX_TOOLS:
            raise invalid(tool.path, f"is over the limit of {MAX_TOOLS:,} tools")
        if not (own_name := tool.text("name")):
            raise invalid(tool.path_of("name"), "must not be empty")
        if (name := flat_name(namespace, own_name)) in self.names:
            raise invalid(tool.path_of("name"), f"makes a second tool named {shortened(name)!r}")
        self.names[name] = ToolName(own_name, namespace, kind == "custom")
        self._namespaces.setdefault(namespace, []).append(name)
        description = tool.optional_text("description")
        add = self._add_custom if kind == "custom" else self._add_function
        shown = {"type": kind, "name": own_name, "description": description}
        return shown | add(tool, name, description)

    def _add_function(self, tool: Node, name: str, description: str | None) -> dict[str, Any]:
        schema = None if tool.get("parameters") is None else tool.child("parameters").fields
        if (strict := tool.optional_flag("strict")) is None:
            strict = self._has_grammars and has_strict_form(schema)
            self._unasked_chars += len(repr(schema)) if strict else 0
            strict = strict and self._unasked_chars <= _MAX_UNASKED_CHARS
        function = {"name": name, "description": description, "parameters": schema}
        function = without_nulls(function | {"strict": strict or None})
        self.functions.append({"type": "function", "function": function})
        return {"parameters": schema, "strict": strict}

    def _add_custom(self, tool: Node, name: str, description: str | None) -> dict[str, Any]:
        given, grammar = tool.child("format", {}), None
        if (kind := given.one_of("type", ("text", "grammar"), "text")) == "grammar":
            grammar = {field: given.get(field) for field in ("syntax", "definition")}
        function = self._custom.as_function(name, description or "", grammar, given.path)
        self.functions.append({"type": "function", "function": function})
        return {"format": {"type": kind, **(grammar or {})}}

    def _find(self, reference: Node) -> str:
        if reference.text("type") not in ("function", "custom"):
            raise reference.unsupported_type(_ONLY_OWN_TOOLS)
        name = flat_name(reference.optional_text("namespace"), reference.text("name"))
        if name not in self.names:
            raise invalid(
                reference.path_of("name"), f"is {shortened(name)!r}, which is not in tools"
            )
        return name

    def _find_all(self, reference: Node) -> list[str]:
        if reference.get("type") != "namespace":
            return [self._find(reference)]
        return self._namespaces.get(reference.text("name"), [])


def _function(name: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name}}
