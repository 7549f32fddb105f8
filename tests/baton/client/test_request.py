import subprocess
import sys

import pytest
from opentelemetry.sdk.trace import TracerProvider

from baton.client import BatonError, Client, EncoderSpan
from baton.client.request import build_start
from baton.v1 import common_pb2


def test_each_keyword_reaches_its_field():
    sampling = {
        "max_tokens": 9,
        "temperature": 0.5,
        "top_k": 3,
        "top_p": 0.9,
        "seed": 0,
        "ignore_eos": True,
        "presence_penalty": 0.25,
        "frequency_penalty": -1,
        "repetition_penalty": 1.5,
        "logprobs": 0,
    }
    routing = {
        "model": "m",
        "priority": 0,
        "tenant": "t",
        "ttft_slo_ms": 1,
        "tpot_slo_ms": 2,
        "request_id": "r",
    }
    rest = {
        "stop": "END",
        "encoder_spans": [EncoderSpan(1, 2, b"x")],
        "timeout_s": 2,
        "api_key": "k",
    }
    start = build_start(range(4), sampling | routing | rest)
    assert start.request.sampling == common_pb2.Sampling(**sampling, stop=["END"])
    assert {name: getattr(start.request, name) for name in routing} == routing
    assert start.request.HasField("priority")
    assert list(start.request.prompt_token_ids) == [0, 1, 2, 3]
    assert list(start.request.encoder_spans) == [
        common_pb2.EncoderSpan(start=1, length=2, data=b"x")
    ]
    assert (start.timeout_ms, start.api_key) == (2000, "k")


def test_ids_and_seeds_are_chosen_anew_for_each_request():
    one, two = (build_start("a", {"seed": None}).request for _ in range(2))
    assert one.request_id != two.request_id
    assert one.sampling.seed != two.sampling.seed


def test_a_chosen_seed_survives_a_reader_of_json_that_has_only_doubles():
    seeds = [build_start("a", {}).request.sampling.seed for _ in range(20)]
    assert [int(float(seed)) for seed in seeds] == seeds


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (None, {}, "either a prompt or messages"),
        ("a", {"messages": []}, "either a prompt or messages"),
        (b"secret", {}, "not bytes"),
        ("secret\ud800", {}, "prompt must be valid Unicode text"),
        ([2**31], {}, "prompt_token_ids must be a list in which each item is an integer from"),
        (7, {}, "prompt_token_ids must be a list"),
        ("a", {"priority": 2**40}, "priority must be an integer from -2**31 to 2**31 - 1"),
        ("a", {"max_tokens": 1.5}, "max_tokens must be an integer"),
        ("a", {"seed": 2**63}, "seed must be an integer from -2**63"),
        ("a", {"temperature": "hot"}, "temperature must be a number"),
        ([{"role": "user", "content": "secret"}], {}, "give a chat as messages="),
        ("a", {"timeout_s": 1e7 + 1}, "timeout_s must be above 0 and at most 10,000,000"),
        ("a", {"timeout_s": 0}, "timeout_s must be above 0"),
        ("a", {"timeout_s": float("nan")}, "timeout_s must be above 0"),
        ("a", {"encoder_spans": [3]}, "encoder_spans must be a list of EncoderSpan"),
        (None, {"messages": [{"role": "user", "text": "secret"}]}, "messages[0] must be a dict"),
        (None, {"messages": "secret"}, "each item is role"),
    ],
)
def test_a_value_that_fits_no_field_is_named_and_not_quoted(prompt, options, message):
    with pytest.raises(BatonError, match="INVALID_ARGUMENT") as caught:
        build_start(prompt, options)
    assert message in caught.value.message
    assert "secret" not in caught.value.message


def test_a_misspelt_keyword_is_refused():
    with pytest.raises(TypeError, match="max_token"):
        build_start("a", {"max_token": 3})


def test_a_key_that_cannot_be_a_header_is_refused():
    with pytest.raises(BatonError, match="api_key must be printable ASCII"):
        Client(api_key="key\n")


def test_the_current_span_is_the_parent_unless_one_is_given():
    with TracerProvider().get_tracer("test").start_as_current_span("caller") as span:
        context = span.get_span_context()
        inherited, given = build_start("a", {}), build_start("a", {"traceparent": "mine"})
    assert inherited.traceparent.startswith(f"00-{context.trace_id:032x}-{context.span_id:016x}-")
    assert given.traceparent == "mine"
    assert build_start("a", {}).traceparent == ""


def test_the_client_needs_neither_opentelemetry_nor_torch():
    script = (
        "import sys; sys.modules.update(opentelemetry=None, torch=None)\n"
        "from baton.client.request import build_start\n"
        "print(build_start('hi', {}).request.prompt)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "hi\n"
