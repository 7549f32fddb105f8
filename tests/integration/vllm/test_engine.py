"""`baton engine` conforms before a real vLLM, and notices its limit and a hung engine core."""

import time

import pytest

from tests.support.cluster import BATON, Cluster, read_tokens, run_baton, wait_until
from tests.support.rigs.real_events import assert_blocks_are_reported
from tests.support.rigs.vllm_cluster import SLOTS, add_engine, slowed_after

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("vllm"), pytest.mark.timeout(900)]

LONG = {"max_tokens": 300, "ignore_eos": True, "temperature": 0, "priority": 10}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, server):
    folder = tmp_path_factory.mktemp("cluster")
    with Cluster(folder) as cluster:
        add_engine(cluster, folder, server, health_timeout_s=None)
        cluster.wait_ready()
        yield cluster


async def test_vllms_kv_events_are_found_and_get_the_schedulers_hashes(server):
    await assert_blocks_are_reported(server.url)


def test_it_conforms(server):
    engine = [*BATON, "engine", "--url", server.url, "--max-sequences", SLOTS]
    engine += ["--health-timeout-s", 120, "--exit-with-stdin"]
    run = run_baton("conformance", "--patience-s", 60, "--", *engine, timeout_s=600)
    assert run.returncode == 0, run.stdout


def test_a_lower_limit_is_found_and_an_urgent_request_then_cuts_in(cluster, server):
    def start():
        return [cluster.client.generate([5, 6, 7 + n], **LONG) for n in range(SLOTS + 2)]

    assert cluster.state().workers[0].max_sequences == 256
    with slowed_after(server, 2, start) as streams:
        wait_until(lambda: cluster.state().workers[0].max_sequences == SLOTS, "a lower limit")
        assert f"at most {SLOTS} sequences" in cluster.workers["vllm"].log()
        assert cluster.client.generate("Hi", max_tokens=1).result().token_ids
        assert len(cluster.requests()) == len(streams)
    assert [len(stream.result().token_ids) for stream in streams] == [300] * len(streams)


def test_a_hung_engine_core_is_noticed_in_seconds_and_its_answer_goes_on_later(cluster, server):
    undisturbed = cluster.client.generate([5, 6, 7], **LONG).result().token_ids
    with slowed_after(server, 2, lambda: cluster.client.generate([5, 6, 7], **LONG)) as stream:
        token_ids = read_tokens(stream, 1)
        server.freeze()
        try:
            frozen_s = time.monotonic()
            wait_until(lambda: not cluster.state().workers, "the adapter to leave", timeout_s=30)
            print(f"noticed after {time.monotonic() - frozen_s:.1f} s")
            assert server.fetch("/health") == b""
        finally:
            server.thaw()
    assert token_ids + read_tokens(stream, 300 - len(token_ids)) == undisturbed
