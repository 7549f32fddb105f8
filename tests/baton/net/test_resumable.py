import pytest

from baton.net.resumable import obstacle

TOOL = {"type": "function", "function": {"name": "f", "strict": False}}
CHAT = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "tools": [TOOL]}


@pytest.mark.parametrize(
    "fields",
    [
        {"stream": True, "temperature": 0, "tool_choice": "auto", "parallel_tool_calls": True},
        {"n": 1, "stop": [], "logprobs": False, "response_format": None},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]},
        {"messages": 3, "tools": [None]},
    ],
)
def test_a_chat_with_plain_tools_can_be_resumed(fields):
    assert obstacle(CHAT | fields) == ""


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"structured_outputs": {"regex": "a"}}, "structured_outputs"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": TOOL}, "tool_choice"),
        ({"parallel_tool_calls": False}, "parallel_tool_calls"),
        ({"tools": [TOOL, {"function": {"name": "g", "strict": True}}]}, "a strict tool"),
        ({"n": 2}, "n"),
        ({"stop": "x"}, "stop"),
        ({"logprobs": True}, "logprobs"),
        ({"my secret": 1}, "a field of the server's own"),
        ({"messages": [{"content": [{"type": "image_url"}]}]}, "content that is not text"),
    ],
)
def test_what_would_start_afresh_on_a_resumed_prompt_is_named(fields, expected):
    assert obstacle(CHAT | fields) == expected
