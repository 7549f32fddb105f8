"""What the tiny checkpoint of scripts/train_tool_caller.py is asked, and what it answers."""

import copy
import json

CITIES = ("Paris", "Cairo", "Lima", "Oslo")
TEXT = "I will plan it and book a room."
CLOSING = "All is booked."  # once it has the calls' results

_NOTES = (
    "Leave early for {city} and take the slow train past farms, rivers and old stone bridges. "
    "On arrival drop both bags, buy fresh bread, then walk north until you reach a quiet square "
    "where painters sell small pictures. Eat lunch outside if it stays dry. Later climb that tall "
    "tower, count every step, look across {city} toward distant hills, and write three postcards "
    "home. When evening comes, find some music near water, order soup with cheese, ask our waiter "
    "about tomorrow's market, and sleep before midnight. Next morning rent two bicycles, follow "
    "green signs through parks, stop at any museum which seems empty, and sketch one statue "
    "badly. After coffee visit their library, read local news, borrow nothing, then catch "
    "whichever ferry leaves first. Wave goodbye from its deck, watch gulls chase crumbs, and "
    "promise yourself another week in {city} next spring."
)


def _object(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


_STRING = {"type": "string"}
# The model writes 1 for the version. A 2 shows that a grammar was in force to the end.
SCHEMA = _object(city=_STRING, notes=_STRING, version={"const": 2})
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": parameters}}
    for name, parameters in {
        "plan_trip": _object(city=_STRING, notes=_STRING, version={"type": "integer"}),
        "book_room": _object(city=_STRING),
    }.items()
]
STRICT_TOOLS = copy.deepcopy(TOOLS)
STRICT_TOOLS[0]["function"].update(parameters=SCHEMA, strict=True)


def question(city):
    return f"Plan a trip to {city}."


def reasoning(city):
    return f"They want to see {city}, so I should think of what is good there."


def plan(city, version=1):
    return {"city": city, "notes": _NOTES.format(city=city), "version": version}


def calls(city, version=1):
    return [("plan_trip", plan(city, version)), ("book_room", {"city": city})]


def written(city, tools=True):
    """The answer before it is parsed. With no tools, its text is the plan in JSON."""
    start = f"<think>\n{reasoning(city)}\n</think>\n\n"
    if not tools:
        return start + json.dumps(plan(city))
    objects = (json.dumps({"name": name, "arguments": value}) for name, value in calls(city))
    return start + TEXT + "".join(f"\n<tool_call>\n{each}\n</tool_call>" for each in objects)
