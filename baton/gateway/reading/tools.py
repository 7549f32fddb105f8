"""Reads a chat's tools, and which of them it may or must call."""

from typing import Any

from baton.gateway.http import fields
from baton.gateway.http.errors import ApiError, invalid
from baton.gateway.http.fields import Json
from baton.gateway.reading.custom_tools import CustomTools
from baton.v1.scheduler_pb2 import TOOL_CHOICE_NONE, TOOL_CHOICE_REQUIRED, TOOL_CHOICE_UNSPECIFIED

_MODES = {
    "auto": TOOL_CHOICE_UNSPECIFIED,
    "none": TOOL_CHOICE_NONE,
    "required": TOOL_CHOICE_REQUIRED,
    "any": TOOL_CHOICE_REQUIRED,  # Mistral's word for it
}
_KINDS = ("function", "custom")


def read_tools(body: Json, has_grammars: bool) -> dict[str, Any]:
    """The fields of a Chat. Raises ApiError."""
    if legacy := is_legacy(body):
        if body.get("tools"):
            raise invalid("functions", "is the older form of tools; send only one of them")
        given: list[Json] = [{"function": each} for each in fields.objects(body, "functions")]
    else:
        given = fields.objects(body, "tools")
    custom = CustomTools(has_grammars)
    tools = [_tool(each, index, legacy, custom) for index, each in enumerate(given)]
    name = choice_field(body)
    chat = _choice(body.get(name), name)
    if not tools:
        return chat if chat["tool_choice"] == TOOL_CHOICE_REQUIRED else {}  # which is refused
    one = body.get("parallel_tool_calls") is not None and not fields.flag(
        body, "parallel_tool_calls"
    )
    return {"tools": tools, "single_call": legacy or one} | chat


def is_legacy(body: Json) -> bool:
    return bool(body.get("functions"))


def choice_field(body: Json) -> str:
    return "function_call" if body.get("tool_choice") is None else "tool_choice"


def custom_names(body: Json) -> frozenset[str]:
    """Of a body that `read_tools` has taken."""
    tools = body.get("tools") or ()
    return frozenset(each["custom"]["name"] for each in tools if each.get("type") == "custom")


def _tool(tool: Json, index: int, legacy: bool, custom: CustomTools) -> dict[str, Any]:
    kind = tool.get("type") or "function"
    if kind not in _KINDS:
        raise invalid(f"tools[{index}].type", "must be 'function' or 'custom'")
    place = f"functions[{index}]" if legacy else f"tools[{index}].{kind}"
    if not isinstance(spec := tool.get(kind), dict):
        raise invalid(place, "must be an object with a name")
    try:
        return _function(spec if kind == "function" else _custom(spec, custom))
    except ApiError as error:
        raise fields.inside(place, error) from None


def _custom(spec: Json, custom: CustomTools) -> Json:
    form = fields.mapping(spec, "format")
    if form.get("type") not in (None, "text", "grammar"):
        raise invalid("format.type", "must be 'text' or 'grammar'")
    if not isinstance(grammar := form.get("grammar"), dict) and form.get("type") == "grammar":
        raise invalid("format.grammar", "must be an object with a syntax and a definition")
    name, description = fields.text(spec, "name"), fields.text(spec, "description")
    held = grammar if isinstance(grammar, dict) and form.get("type") != "text" else None
    return custom.as_function(name, description, held, "format.grammar")


def _function(spec: Json) -> dict[str, Any]:
    """What is left out stays out, since a template writes a tool as it is given."""
    if not (name := fields.text(spec, "name")):
        raise invalid("name", "must be a string that is not empty")
    tool: dict[str, Any] = {"name": name}
    if spec.get("description") is not None:
        tool["description"] = fields.text(spec, "description")
    if spec.get("parameters") is not None:
        tool["parameters_json"] = fields.json_text(fields.mapping(spec, "parameters"), "parameters")
    if spec.get("strict") is not None:
        tool["strict"] = fields.flag(spec, "strict")
    return tool


def _choice(choice: object, name: str) -> dict[str, Any]:
    if choice is None or (isinstance(choice, str) and choice in _MODES):
        return {"tool_choice": _MODES[choice or "auto"]}
    if not isinstance(choice, dict):
        raise invalid(name, "must be 'auto', 'none', 'required', or an object that names a tool")
    if choice.get("type") != "allowed_tools":
        forced = [_named(choice, name)]
        return {"tool_choice": TOOL_CHOICE_REQUIRED, "allowed_tools": forced, "single_call": True}
    allowed, name = choice.get("allowed_tools"), f"{name}.allowed_tools"
    if not (isinstance(allowed, dict) and fields.is_list_of(dict, allowed.get("tools"))):
        raise invalid(name, "must be an object with a mode and a list of tools")
    if (mode := allowed.get("mode") or "auto") not in ("auto", "required"):
        raise invalid(f"{name}.mode", "must be 'auto' or 'required'")
    names = [_named(each, f"{name}.tools[{at}]") for at, each in enumerate(allowed["tools"])]
    if not names and mode == "required":
        raise invalid(f"{name}.tools", "must not be empty if a call is required")
    return {"tool_choice": _MODES[mode if names else "none"], "allowed_tools": names}


def _named(choice: Json, place: str) -> str:
    inner = choice.get("function") or choice.get("custom") or choice
    if isinstance(inner, dict) and isinstance(name := inner.get("name"), str):
        return name
    raise invalid(place, 'must name a tool, as in {"type": "function", "function": {"name": "f"}}')
