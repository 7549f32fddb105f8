"""Grammars hold through a real scheduler and workers, whatever happens to a request."""

import json

import grpc
import pytest

from baton.client import BatonError
from baton.v1.common_pb2 import Grammar
from benchmarks import grammar_validity
from tests.support.cluster import Cluster, read_tokens
from tests.support.models.checkpoints import SMOLLM2
from worker_runtime.toy import reference_answer

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

# It is one string, so any cut falls inside a value. Each place in it allows other characters.
LONG = Grammar(json_schema=json.dumps({"type": "string", "pattern": "^([a-m][0-9][N-Z]){100}$"}))
# It compiles at once, and each token has more ways to be parsed than the last.
AMBIGUOUS = Grammar(lark='start: s "!"\ns: s s s s | s s s | s s | /[a-z]/')


def undisturbed(prompt, grammar=LONG, tokens=400):
    return reference_answer(prompt, tokens, grammar=grammar)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("grammars")) as cluster:
        cluster.add("prefill", lending=False)
        cluster.add("decode", max_sequences=2, toy_step_ms=4, grammar_timeout_s=3)
        yield cluster


def begin(cluster, prompt):
    stream = cluster.client.generate(prompt, grammar=LONG, temperature=0, priority=10)
    read_tokens(stream, 5)
    return stream


@pytest.mark.xdist_group("grammars")
@pytest.mark.parametrize("mode", grammar_validity.MODES)
def test_a_value_that_is_cut_by_a_preemption_ends_as_if_undisturbed(cluster, mode):
    cluster.replace_scheduler(preemption_mode=mode, lending=False)
    cluster.wait_ready()
    streams = {prompt: begin(cluster, prompt) for prompt in ("one", "two")}
    urgent = cluster.client.generate("now", choices=["yes", "no"], priority=0).result()
    answers = {prompt: stream.result() for prompt, stream in streams.items()}
    assert urgent.text in ("yes", "no")
    assert sum(answer.usage.preemptions for answer in answers.values()) >= 1
    for prompt, answer in answers.items():
        assert answer.token_ids == undisturbed(prompt)
        assert len(json.loads(answer.text)) == 300


@pytest.mark.xdist_group("grammars")
@pytest.mark.parametrize("part", ["worker", "scheduler"])
def test_it_outlasts_the_death_of(cluster, part):
    cluster.wait_ready()
    stream = begin(cluster, "one")
    (cluster.scheduler if part == "scheduler" else cluster.workers["decode-0"]).restart()
    assert stream.result().token_ids == undisturbed("one")


@pytest.mark.xdist_group("grammars")
def test_a_grammar_that_grows_too_complex_fails_by_name_and_alone(cluster):
    cluster.wait_ready()
    beside = begin(cluster, "one")
    with pytest.raises(BatonError, match="grammar is too complex") as caught:
        cluster.client.generate(
            "two", grammar=AMBIGUOUS, logit_bias={ord("!"): -100}, timeout_s=120
        ).result()
    assert caught.value.code == grpc.StatusCode.INVALID_ARGUMENT
    answer = beside.result()
    assert (answer.token_ids, answer.usage.preemptions) == (undisturbed("one"), 0)


def test_smollm2_answers_fit_their_schemas_across_a_recompute(tmp_path):
    results = list(grammar_validity.run(tmp_path, SMOLLM2, count=4, slots=4))
    assert [fault for *_, fault in results] == [None] * 4
    assert any(answer.usage.preemptions for _, answer, _ in results)
