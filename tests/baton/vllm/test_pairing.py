"""What the plug-in does for `baton engine`, on an engine of slots only."""

import pytest

from baton.net.pairing import CONTROL, LEASE_S, SIGNATURE, Answer, Control
from baton.vllm.pairing import MAX_SESSIONS, Pairing
from baton.vllm.settings import PluginSettings
from tests.support.fakes.small_engine import Request, SmallEngine


class Script:
    def __init__(self):
        self.now_s = 0.0
        self.engine = SmallEngine(None, PluginSettings(), slots=8)
        self.pairing = Pairing(self.engine, lambda: self.now_s)

    def add(self, name, tag=None):
        self.engine.waiting.append(request := Request(name, 100))
        self.pairing.add(request, tag or name)
        return request

    def evict(self, serial, *tags, session="s"):
        self.pairing.control(Control(session, serial, list(tags)))

    def step(self):
        """Returns the names of those that run."""
        self.pairing.before_step()
        self.engine.running += self.engine.waiting
        self.engine.waiting.clear()
        return sorted(request.request_id for request in self.engine.running)


def test_every_choice_of_an_evicted_request_stops_until_it_is_resumed():
    script = Script()
    first, *_ = script.add("a0", "a"), script.add("a1", "a"), script.add("b")
    assert script.step() == ["a0", "a1", "b"]
    script.evict(1, "a")
    assert script.step() == ["b"]
    script.evict(2, "a")
    assert script.step() == ["b"]
    script.evict(3)
    assert (script.step(), first.preemptions) == (["a0", "a1", "b"], 1)


def test_an_eviction_may_overtake_its_request_and_a_late_message_changes_nothing():
    script = Script()
    script.evict(2, "a")
    script.step()
    script.add("a")
    script.evict(1)
    assert script.step() == []


def test_a_request_that_cannot_stop_yet_stops_when_it_can():
    script = Script()
    request = script.add("a")
    script.step()
    request.loading = True
    script.evict(1, "a")
    assert script.step() == ["a"]
    request.loading = False
    assert script.step() == []


def test_what_an_adapter_evicted_runs_once_its_own_lease_has_ended():
    script = Script()
    script.add("a"), script.add("b")
    script.evict(1, "b", session="new")
    script.evict(1, "a", session="old")
    script.now_s = LEASE_S - 1
    script.evict(2, "b", session="new")
    assert script.step() == []
    script.now_s = LEASE_S
    assert script.step() == ["a"]


def test_the_oldest_of_too_many_sessions_is_forgotten():
    script = Script()
    script.add("a")
    script.evict(1, "a")
    assert script.step() == []
    for index in range(MAX_SESSIONS):
        script.evict(1, session=str(index))
    assert script.step() == ["a"]


def test_a_plug_in_that_has_the_workers_key_takes_only_what_was_signed_with_it():
    control = Control("s", 1, ["a"])

    def parse(signed_with, key):
        xargs = control.to_xargs(signed_with)
        return Control.parse(xargs[CONTROL], xargs[SIGNATURE], key)

    assert parse("key", "key") == parse("key", None) == parse(None, None) == control
    for wrong in ("other", None):
        with pytest.raises(ValueError, match="BATON_WORKER_KEY"):
            parse(wrong, "key")


@pytest.mark.parametrize(
    "text", [3, "", "[]", "\ud800", '{"session": 1}', "[" * 5000], ids=range(6)
)
def test_a_malformed_control_is_refused(text):
    with pytest.raises(ValueError, match="malformed"):
        Control.parse(text, None, None)


def test_only_the_plug_ins_own_error_is_an_answer():
    assert Answer.parse(Answer(max_sequences=7).to_message()) == (7, "")
    assert Answer.parse("Internal server error") is None
