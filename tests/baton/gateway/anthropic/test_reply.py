"""Answers as messages, read by the anthropic package's own types and accumulator."""

import json

import pytest
from anthropic.lib.streaming._messages import accumulate_event
from anthropic.types import Message, RawMessageStreamEvent
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from baton.client import Usage
from baton.gateway.anthropic import signatures
from baton.gateway.anthropic.reply import MessageSerializer
from baton.gateway.anthropic.request import Notes
from baton.gateway.pipeline.api import Outcome, SerializerArgs
from baton.text.parts import Reasoning
from baton.v1.scheduler_pb2 import ToolCall

EVENT = TypeAdapter(RawMessageStreamEvent)
CALLS = [ToolCall(id=f"call_{n}", name="add", arguments_json=f'{{"a": {n}}}') for n in (1, 2)]
PARTS = [Reasoning("Hm, é."), "Let me\n\nsee.", *CALLS, "So.", Reasoning("Oh.")]
USAGE = Usage(prompt_tokens=100, output_tokens=9, cached_tokens=64, preemptions=0)


def serializer(max_tokens=9, hides_thinking=False):
    notes = Notes(max_tokens, hides_thinking)
    return MessageSerializer(SerializerArgs("msg_1", "toy", notes, "default", None))


def whole(outcome, **notes):
    return Message.model_validate(serializer(**notes).full_response([outcome]))


def streamed(outcome, pieces, **notes):
    writer, message, buffers, open_blocks = serializer(**notes), None, {}, []
    events = [writer.first_event(0, 90), *(writer.part_events(0, [each], ()) for each in pieces)]
    for lines in "".join([*events, writer.last_event(0, outcome)]).split("\n\n")[:-1]:
        name, data = lines.split("\n")
        event = EVENT.validate_python(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {event.type}"
        if event.type == "content_block_start":
            open_blocks.append(event.index)
        assert open_blocks == ([event.index] if event.type.startswith("content_block") else [])
        if event.type == "content_block_stop":
            open_blocks.pop()
        message = accumulate_event(event=event, current_snapshot=message, json_bufs=buffers)
    assert event.type == "message_stop"
    return Message.model_validate(message.to_dict())


@settings(derandomize=True, max_examples=20, deadline=None, database=None)
@given(st.integers(1, 12), st.booleans())
def test_the_events_add_up_to_the_whole_message_wherever_it_is_cut(size, hides_thinking):
    def cut(text):
        return [text[at : at + size] for at in range(0, len(text), size)]

    pieces = [*map(Reasoning, cut("Hm, é.")), *cut(PARTS[1]), *PARTS[2:]]
    outcome = Outcome(PARTS, "tool_calls", USAGE, reasoning_tokens=4)
    notes = {"hides_thinking": hides_thinking}
    assert streamed(outcome, pieces, **notes) == whole(outcome, **notes)


def test_each_part_is_a_block_and_cached_tokens_are_counted_apart():
    message = whole(Outcome(PARTS[:3], "tool_calls", USAGE, reasoning_tokens=4))
    thought, words, call = message.content
    assert (thought.thinking, words.text) == ("Hm, é.", "Let me\n\nsee.") and thought.signature
    assert (call.id, call.name, call.input) == ("call_1", "add", {"a": 1})
    assert message.stop_reason == "tool_use"
    usage = message.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (36, 64)
    assert (usage.output_tokens, usage.output_tokens_details.thinking_tokens) == (9, 4)


def test_omitted_thinking_is_only_in_the_signature():
    (thought,) = whole(Outcome(PARTS[:1], "stop", USAGE), hides_thinking=True).content
    assert (thought.thinking, signatures.carried_by(thought.signature)) == ("", "Hm, é.")


@pytest.mark.parametrize(
    "finish_reason, stop, max_tokens, expected",
    [
        ("stop", None, 20, ("end_turn", None)),
        ("stop", "END", 20, ("stop_sequence", "END")),
        ("length", None, 9, ("max_tokens", None)),
        ("length", None, 20, ("model_context_window_exceeded", None)),
    ],
)
def test_stop_reasons(finish_reason, stop, max_tokens, expected):
    message = whole(Outcome(["a"], finish_reason, USAGE, stop), max_tokens=max_tokens)
    assert (message.stop_reason, message.stop_sequence) == expected


def test_warming_the_cache_has_no_output():
    outcome = Outcome(["a"], "stop", USAGE)
    message = whole(outcome, max_tokens=0)
    assert (message.content, message.stop_reason) == ([], "max_tokens")
    assert message.usage.output_tokens == 0 and streamed(outcome, ["a"], max_tokens=0) == message


@pytest.mark.parametrize("number", ["NaN", "1e999"])
def test_a_call_that_json_cannot_hold_is_text(number):
    call = ToolCall(id="call_1", name="add", arguments_json=f'{{"a": {number}}}')
    outcome = Outcome([call], "tool_calls", USAGE)
    message = whole(outcome)
    assert (message.stop_reason, number in message.content[0].text) == ("end_turn", True)
    assert streamed(outcome, [call]) == message
