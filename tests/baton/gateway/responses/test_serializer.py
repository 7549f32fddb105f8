"""Responses and their events, from the parts of an answer."""

import pytest

from baton.client import Candidate, Logprobs, Usage
from baton.gateway.http.errors import ApiError
from baton.gateway.pipeline.api import Outcome, SerializerArgs
from baton.gateway.responses.request import translate
from baton.gateway.responses.serializer import ResponseSerializer
from baton.text.parts import Reasoning
from baton.v1.scheduler_pb2 import ToolCall
from tests.support.responses import checked_events, checked_response, outline

USAGE = Usage(prompt_tokens=20, output_tokens=9, cached_tokens=16, preemptions=0)
TOOLS = [
    {"type": "function", "name": "add"},
    {"type": "namespace", "name": "os", "tools": [{"type": "custom", "name": "run"}]},
]
ADD = ToolCall(id="a", name="add", arguments_json='{"a": 1}')
RUN = ToolCall(id="b", name="os__run", arguments_json='{"input": "ls \\"é\\"\\n"}')


def serializer(**body):
    notes = translate({"input": "hi", "tools": TOOLS} | body, None).notes
    return ResponseSerializer(SerializerArgs("resp_1", "toy", notes, "flex", None))


def stream(steps, finish_reason="stop", **body):
    """Each step is new parts, with the logprobs of new tokens."""
    writer = serializer(**body)
    text = writer.first_event(0, 20) + "".join(writer.part_events(0, *step) for step in steps)
    outcome = Outcome([], finish_reason, USAGE)
    return checked_events(text + writer.last_event(0, outcome) + writer.closing_events([outcome]))


def tokens(*pieces):
    return [Logprobs(Candidate(0, -1.0, piece.encode()), ()) for piece in pieces]


def test_each_kind_of_item_has_its_events_in_order():
    parts = [Reasoning("H"), Reasoning("m."), "So:", ADD, RUN]
    events = stream([([part], []) for part in parts], "tool_calls")
    assert [event.type.removeprefix("response.") for event in events] == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", *["reasoning_text.delta"] * 2),
        *("reasoning_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta"),
        *("function_call_arguments.done", "output_item.done"),
        *("output_item.added", "custom_tool_call_input.delta"),
        *("custom_tool_call_input.done", "output_item.done"),
        "completed",
    ]
    run = events[-1].response.output[-1]
    assert (run.call_id, run.namespace, run.name, run.input) == ("b", "os", "run", 'ls "é"\n')


def test_a_whole_response_has_the_items_the_usage_and_the_requests_settings():
    writer = serializer(instructions="Be brief.", metadata={"run": "7"}, store=True)
    outcome = Outcome([Reasoning("Hm."), "So:", ADD], "tool_calls", USAGE, reasoning_tokens=4)
    response = checked_response(writer.full_response([outcome]))
    wanted = [("reasoning", "Hm."), ("message", "So:"), ("function_call", '{"a": 1}')]
    assert (response.status, outline(response)) == ("completed", wanted)
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (20, 9, 29)
    assert usage.input_tokens_details.cached_tokens == 16
    assert usage.output_tokens_details.reasoning_tokens == 4
    assert (response.instructions, response.metadata) == ("Be brief.", {"run": "7"})
    assert (response.store, response.service_tier) == (False, "flex")


def test_a_caller_who_asks_for_a_summary_finds_the_reasoning_there():
    events = stream([([Reasoning("Hm."), "Yes."], [])], reasoning={"summary": "auto"})
    assert [event.type.removeprefix("response.reasoning_summary_") for event in events[3:7]] == [
        *("part.added", "text.delta", "text.done", "part.done")
    ]
    assert events[-1].response.output[0].summary[0].text == "Hm."


def test_an_answer_that_is_cut_off_is_incomplete():
    last = stream([([Reasoning("Hm")], [])], "length")[-1]
    assert last.type == "response.incomplete"
    assert last.response.incomplete_details.reason == "max_output_tokens"
    assert [(item.type, item.status) for item in last.response.output] == [
        ("reasoning", "incomplete")
    ]


def test_an_answer_of_nothing_is_an_empty_message():
    assert outline(stream([])[-1].response) == [("message", "")]


def test_a_message_has_the_logprobs_of_its_own_tokens_only():
    steps = [
        ([Reasoning("Yes")], tokens("<think>", "Yes")),
        ([], tokens("</think>", "\n")),
        (["Yes, a"], tokens("Yes", ", a <")),
        ([" <b"], tokens("b")),
        ([ADD], tokens("<tool_call>", "add", "</tool_call>")),
    ]
    every = [token for _, new in steps for token in new]
    whole = Outcome([Reasoning("Yes"), "Yes, a <b", ADD], "tool_calls", USAGE, logprobs=every)
    for response in (
        stream(steps)[-1].response,
        checked_response(serializer().full_response([whole])),
    ):
        assert [each.token for each in response.output[1].content[0].logprobs] == [
            "Yes",
            ", a <",
            "b",
        ]


@pytest.mark.parametrize(
    ("status", "code", "failure"),
    [
        (502, "answer_lost", "server_error"),
        (429, "rate_limit_exceeded", "rate_limit_exceeded"),
        (400, "context_length_exceeded", "invalid_prompt"),
    ],
)
@pytest.mark.parametrize("so_far", [[], [("message", "Half")]])
def test_an_error_ends_the_stream_as_a_failed_response(status, code, failure, so_far):
    writer = serializer()
    text = writer.first_event(0, 20) + writer.part_events(0, ["Half"], []) if so_far else ""
    *_, error, failed = checked_events(text + writer.error_event(ApiError(status, code, "why")))
    assert (error.type, error.code, error.error["code"]) == ("error", code, code)
    assert (failed.type, failed.response.error.code) == ("response.failed", failure)
    assert outline(failed.response) == so_far
