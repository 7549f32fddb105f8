import pytest

from baton.v1 import worker_pb2 as pb
from baton.vllm import xargs


def test_xargs_are_read_as_numbers_or_as_text():
    given = {"baton_tenant": 42, "baton_ttft_slo_ms": "300", "baton_tpot_slo_ms": 20, "theirs": []}
    assert xargs.from_xargs(given) == pb.OwnRequest(tenant="42", ttft_slo_ms=300, tpot_slo_ms=20)
    assert xargs.from_xargs(None) == pb.OwnRequest()


@pytest.mark.parametrize("value", ["soon", "nan", "inf", -1, 10**400, [1], None])
def test_a_bad_target_is_refused(value):
    with pytest.raises(xargs.XargsError, match="baton_ttft_slo_ms must be a number from 0 to"):
        xargs.from_xargs({"baton_ttft_slo_ms": value})


@pytest.mark.parametrize("value", ["a\nb", "\ud800", "a" * 257, ["a"], 1.5], ids=range(5))
def test_a_bad_tenant_is_refused(value):
    with pytest.raises(xargs.XargsError, match="baton_tenant must be text of at most 256"):
        xargs.from_xargs({"baton_tenant": value})


def test_a_misspelt_key_is_refused():
    with pytest.raises(xargs.XargsError, match="the keys are baton_tenant"):
        xargs.from_xargs({"baton_tennant": "a"})


def test_an_id_is_the_clients_and_can_be_shown():
    assert xargs.public_id("chatcmpl-abc-0a1b2c3d") == "chatcmpl-abc"
    assert xargs.public_id("a\n\ud800" + "b" * 300) == "a??" + "b" * 253


def test_a_header_that_cannot_be_valid_is_ignored():
    headers = {"good": "00-ab", "long": "a" * 513, "odd": "\ud800"}
    found = [xargs.trace_header(headers, name) for name in (*headers, "absent")]
    assert found == ["00-ab", "", "", ""]


def test_a_trace_context_may_come_in_the_body():
    given = {"baton_traceparent": "00-ab", "baton_tracestate": 7}
    assert xargs.from_xargs(given) == pb.OwnRequest(traceparent="00-ab")
