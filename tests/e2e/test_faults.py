"""Real processes are stopped, frozen and killed while answers are under way."""

import pytest

from benchmarks.faults import chaos
from tests.support.cluster import Cluster, read_tokens, run_baton, wait_until
from tests.support.models.checkpoints import SMOLLM2
from worker_runtime.toy import reference_answer

PROMPT = "a prompt that fills several blocks of KV, and a little of the next"


def begin(cluster, prompt=PROMPT):
    """An answer that is on a decode worker, and goes on for as long as it is read."""
    stream = cluster.client.generate(prompt, max_tokens=20_000, ignore_eos=True)
    return stream, read_tokens(stream, 2)


def where(cluster, stream):
    return cluster.requests()[stream.request_id].worker


def read_on(cluster, stream, token_ids):
    """Reads to beyond all that has been computed so far."""
    computed = cluster.requests()[stream.request_id].output_tokens
    token_ids += read_tokens(stream, computed + 5 - len(token_ids))


def prefilled_tokens(cluster):
    return sum(step.chunk_tokens for step in cluster.client.steps("prefill-0"))


def sigterm(cluster, name):
    assert cluster.workers[name].stop() == 0


def baton_drain(cluster, name):
    assert run_baton("drain", name, f"--scheduler={cluster.address}").returncode == 0
    assert cluster.workers[name].wait() == 0


@pytest.mark.parametrize("drain", [sigterm, pytest.param(baton_drain, marks=pytest.mark.slow)])
def test_a_drained_worker_s_sequences_move_with_their_kv(tmp_path, drain):
    with Cluster(tmp_path, lending=False) as cluster:
        for role in ("prefill", "decode", "decode"):
            cluster.add(role, toy_step_ms=40)
        cluster.wait_ready()
        stream, token_ids = begin(cluster)
        first = where(cluster, stream)
        drain(cluster, first)
        read_on(cluster, stream, token_ids)
        assert {first, where(cluster, stream)} == {"decode-0", "decode-1"}
        assert prefilled_tokens(cluster) == len(PROMPT)
    assert token_ids == reference_answer(PROMPT, len(token_ids), ignore_eos=True)


@pytest.mark.slow
def test_after_a_scheduler_s_sigterm_answers_resume_and_caches_are_kept(tmp_path):
    with Cluster(tmp_path, lending=False) as cluster:
        cluster.add_pair(toy_step_ms=40, max_sequences=1)
        cluster.wait_ready()
        assert cluster.client.generate(PROMPT, max_tokens=1).result().usage.cached_tokens == 0
        stream, token_ids = begin(cluster, "another")
        waiting = cluster.client.generate(PROMPT, max_tokens=3)
        waiting.accepted()
        assert cluster.scheduler.stop() == 0
        cluster.scheduler.start()
        wait_until(lambda: cluster.serving() and stream.request_id in cluster.requests())
        read_on(cluster, stream, token_ids)
        stream.cancel()
        again = waiting.result()
    assert token_ids == reference_answer("another", len(token_ids), ignore_eos=True)
    assert again.token_ids == reference_answer(PROMPT, 3)
    assert again.usage.cached_tokens == len(PROMPT) // 16 * 16


@pytest.mark.slow
def test_in_a_rollout_an_answer_stays_with_the_weights_that_began_it(tmp_path):
    with Cluster(tmp_path, lending=False) as cluster:
        for weights in ("blue", "green"):
            for role in ("prefill", "decode"):
                cluster.add(role, f"{role}-{weights}", toy_weights=weights, toy_step_ms=40)
        cluster.wait_ready()
        stream, token_ids = begin(cluster)
        old = where(cluster, stream).removeprefix("decode-")
        (new,) = {"blue", "green"} - {old}
        sigterm(cluster, f"prefill-{old}")
        cluster.workers[f"decode-{old}"].process.terminate()
        wait_until(lambda: any(w.health == "draining" for w in cluster.state().workers))

        later = cluster.client.generate(PROMPT, max_tokens=8, ignore_eos=True).result()
        read_on(cluster, stream, token_ids)
        assert where(cluster, stream) == f"decode-{old}"
        stream.cancel()
        assert cluster.workers[f"decode-{old}"].wait() == 0
        assert "INFO drained" in cluster.workers[f"decode-{old}"].log()
    assert token_ids == reference_answer(PROMPT, len(token_ids), ignore_eos=True, weights=old)
    assert later.token_ids == reference_answer(PROMPT, 8, ignore_eos=True, weights=new)


@pytest.mark.slow
def test_a_frozen_worker_loses_its_answers_to_another_and_rejoins_when_thawed(tmp_path):
    with Cluster(tmp_path, lending=False, worker_timeout_s=3) as cluster:
        for role in ("prefill", "decode", "decode"):
            cluster.add(role, toy_step_ms=40)
        cluster.wait_ready()
        stream, token_ids = begin(cluster)
        frozen = cluster.workers[where(cluster, stream)]
        frozen.freeze()
        read_on(cluster, stream, token_ids)
        assert frozen.name not in {worker.name for worker in cluster.state().workers}
        cause = f"worker {frozen.name} left: it was silent for the --worker-timeout-s of 3"
        assert cause in cluster.scheduler.log()

        frozen.thaw()
        cluster.wait_ready()
        read_on(cluster, stream, token_ids)
        stream.cancel()
        cluster.wait_idle()
    assert token_ids == reference_answer(PROMPT, len(token_ids), ignore_eos=True)


@pytest.mark.slow
@pytest.mark.timeout(400)
async def test_no_answer_is_lost_or_changed_by_kills_and_freezes(tmp_path):
    tally = await chaos.run(tmp_path, requests=300, faults=6, seed=1)
    assert (tally.right, tally.wrong, tally.lost) == (300, [], [])
    assert len(tally.faults) == 6
    assert all(tally.in_flight)


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_real_model_s_answer_is_the_same_after_its_decode_worker_is_killed(tmp_path):
    def ask():
        options = {"temperature": 0.8, "seed": 7, "ignore_eos": True}
        return cluster.client.generate("A relay race is", max_tokens=48, **options)

    with Cluster(tmp_path) as cluster:
        _, decode = cluster.add_pair(model=SMOLLM2, dtype="float32", kv_tokens=512)
        cluster.wait_ready(timeout_s=300)
        undisturbed = ask().result()
        stream = ask()
        read_tokens(stream, 8)
        assert where(cluster, stream) == decode.name
        decode.kill()
        answer = stream.result()
        assert any(step.decodes for step in cluster.client.steps("prefill-0"))
    assert (answer.token_ids, answer.text) == (undisturbed.token_ids, undisturbed.text)
    assert answer.usage.output_tokens == 48
