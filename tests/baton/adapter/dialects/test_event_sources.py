import pytest

from baton.adapter import EngineSettings
from baton.adapter.dialects.event_sources import EventSource, from_config, from_flags, from_ranks
from baton.config.settings import SettingError


@pytest.mark.parametrize(
    ("told", "host", "endpoint"),
    [
        ("tcp://*:5557", "engine", "tcp://engine:5557"),
        ("tcp://0.0.0.0:5557", "engine", "tcp://engine:5557"),
        ("tcp://127.0.0.1:5557", "engine", "tcp://engine:5557"),
        ("tcp://[::]:5557", "[2001:db8::1]", "tcp://[2001:db8::1]:5557"),
        ("tcp://192.0.2.1:41000", "127.0.0.1", "tcp://192.0.2.1:41000"),
        ("ipc:///run/kv", "localhost", "ipc:///run/kv"),
        ("ipc:///run/kv", "engine", None),
        ("inproc://kv", "localhost", None),
    ],
)
def test_an_endpoint_is_read_as_the_server_meant_it(told, host, endpoint):
    source = from_config({"publisher": "zmq", "endpoint": told}, f"http://{host}:8000")
    assert source == (endpoint and EventSource(endpoint))


def test_a_server_whose_publisher_is_off_has_no_source():
    assert from_config({"publisher": "null", "endpoint": "tcp://*:5557"}, "http://engine") is None


def test_each_rank_has_endpoints_of_its_own():
    config = {"publisher": "zmq", "endpoint": "tcp://*:5557", "replay_endpoint": "ipc:///r"}
    assert from_ranks(config | {"topic": "kv"}, "http://localhost", 2) == [
        ("tcp://localhost:5557", "ipc:///r", "kv"),
        ("tcp://localhost:5558", "ipc:///r_dp1", "kv"),
    ]


def test_the_flags_name_the_sources_or_none():
    def sources(**flags):
        return from_flags(EngineSettings(url="http://engine", **flags))

    assert sources(kv_events=("none",)) == []
    assert sources(kv_events=("tcp://a:1",)) == [EventSource("tcp://a:1")]
    assert sources(kv_events=("ipc://a",), kv_events_replay=("tcp://[::1]:2",)) == [
        EventSource("ipc://a", "tcp://[::1]:2")
    ]


@pytest.mark.parametrize(
    ("events", "replay", "message"),
    [
        (["tcp://*:5557"], [], "in place of any"),
        (["engine:5557"], [], "must be tcp://HOST:PORT"),
        (["tcp://engine:70000"], [], "must be tcp://HOST:PORT"),
        (["none", "tcp://a:1"], [], "must be tcp://HOST:PORT"),
        (["tcp://a:1"] * 65, [], "at most 64 times"),
        (["tcp://a:1"], ["a:2"], "--kv-events-replay must be"),
        ([], ["tcp://a:2"], "one --kv-events-replay for each"),
    ],
)
def test_a_bad_flag_is_refused_by_name(events, replay, message):
    with pytest.raises(SettingError, match=message):
        EngineSettings(url="http://a", kv_events=tuple(events), kv_events_replay=tuple(replay))
