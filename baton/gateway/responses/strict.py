"""Which functions are strict when their callers do not say."""

from typing import Any

_MAX_SCHEMAS = 256
_MAX_DEPTH = 10
_ANNOTATIONS = {"type", "title", "description", "default"}
_SCALARS = {"string": str, "integer": int, "number": float, "boolean": bool, "null": type(None)}


def has_strict_form(schema: object) -> bool:
    """Whether each object is closed and requires all its properties, as OpenAI's strict mode asks.

    It takes only keywords that are sure to compile, since nobody asked for this grammar.
    """
    if not (isinstance(schema, dict) and schema.get("type") == "object"):
        return False
    pending: list[tuple[object, int]] = [(schema, 0)]
    for each, depth in pending:
        inner = _inner_schemas(each) if isinstance(each, dict) else None
        if inner is None or depth > _MAX_DEPTH or len(pending) + len(inner) > _MAX_SCHEMAS:
            return False
        pending += [(one, depth + 1) for one in inner]
    return True


def _inner_schemas(schema: dict[str, Any]) -> list[object] | None:
    """None: this one does not have the form."""
    keywords, kind = schema.keys() - _ANNOTATIONS, schema.get("type")
    if keywords == {"anyOf"} and kind is None:
        return schema["anyOf"] or None if isinstance(schema["anyOf"], list) else None
    if kind == "array":
        return [schema["items"]] if keywords == {"items"} else None
    if kind == "object":
        return [*schema["properties"].values()] if _is_closed(schema, keywords) else None
    kinds: list[Any] = kind if isinstance(kind, list) else [kind]
    if not (kinds and all(isinstance(each, str) and each in _SCALARS for each in kinds)):
        return None
    return [] if not keywords or (keywords == {"enum"} and _is_enum(schema, kinds)) else None


def _is_closed(schema: dict[str, Any], keywords: set[str]) -> bool:
    properties, required = schema.get("properties"), schema.get("required")
    return (
        keywords == {"properties", "required", "additionalProperties"}
        and schema["additionalProperties"] is False
        and isinstance(properties, dict)
        and isinstance(required, list)
        and len(required) == len(properties) <= _MAX_SCHEMAS
        and all(name in required for name in properties)
    )


def _is_enum(schema: dict[str, Any], kinds: list[str]) -> bool:
    values, types = schema["enum"], {_SCALARS[kind] for kind in kinds}
    fits = isinstance(values, list) and 0 < len(values) <= _MAX_SCHEMAS
    return fits and all(type(value) in types for value in values)
