"""Whatever stands in a body's place, it is read or refused, and never fails the gateway."""

import copy

import pytest

from baton.gateway.http.errors import ApiError
from baton.gateway.reading.request import CompletionRequest
from baton.gateway.reading.unsupported import Target
from baton.gateway.reading.ways import CHAT_PATH, read_request
from baton.text.prompts import InvalidField
from baton.v1.scheduler_pb2 import ModelOffer
from tests.support.rigs.scripted_calls import ADD, SHELL

ODD = [None, True, -1, 10**400, float("nan"), "", "\ud800", [], [[]], [{}], {}, {"type": []}]
USUAL = {"tokens": True, "chat": True, "parses": True, "tools": True, "logit_filters": True}
OWN = ModelOffer(grammar=True, **USUAL)
ENGINE = ModelOffer(passthrough=True, renders=True, **USUAL)

CALLS = [
    {"id": "a", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}},
    {"id": "b", "type": "custom", "custom": {"name": "shell", "input": "ls"}},
]
PARTS = [{"type": "text", "text": "a"}, {"type": "thinking", "thinking": "b"}]
FORMAT = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "a"}}
ALLOWED = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "add"}}]}
BODIES = [
    {
        "messages": [
            {"role": "assistant", "content": PARTS, "reasoning": "r", "tool_calls": CALLS},
            {"role": "tool", "content": "1", "tool_call_id": "a", "name": "add"},
        ],
        "tools": [ADD, SHELL | {"custom": {"name": "shell", "format": FORMAT}}],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": ALLOWED},
        "response_format": {"type": "json_schema", "json_schema": {"schema": {}}},
        "logit_bias": {"1": 2},
        "chat_template_kwargs": {"a": 1},
        "reasoning_effort": "low",
    },
    {
        "messages": [{"role": "assistant", "function_call": {"name": "add"}, "prefix": False}],
        "functions": [ADD["function"]],
        "function_call": {"name": "add"},
        "structured_outputs": {"choice": ["a"], "grammar": None, "json": None, "regex": None},
        "logit_bias": [[1, False]],
    }
    | {"cache_salt": "s", "min_p": 0.1, "seed": 1, "echo": True, "include_reasoning": False},
]


def variants(value):
    """The value with each of its places in turn holding each odd value."""
    keys = range(len(value)) if isinstance(value, list) else value
    for key in keys:
        inner = variants(value[key]) if isinstance(value[key], list | dict) else ()
        for odd in (*ODD, *inner):
            changed = copy.copy(value)
            changed[key] = odd
            yield changed


@pytest.mark.parametrize("body", BODIES)
def test_an_odd_value_anywhere_is_read_or_refused(body):
    assert isinstance(read_request(CHAT_PATH, Target(OWN, True, False), body), CompletionRequest)
    for offer in (OWN, ENGINE):
        statuses = set()
        for variant in variants(body):
            try:
                read_request(CHAT_PATH, Target(offer, True, False), variant)
            except (ApiError, InvalidField) as error:
                statuses.add(getattr(error, "status", 400))
        assert statuses == {400}
