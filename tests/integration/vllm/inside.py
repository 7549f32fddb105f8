"""The plug-in in vLLM's real engine loop, with a real Baton scheduler. The device is a fake, so
that each test has an engine with settings of its own, and can look inside. To run some by hand:

build/tools/vllm/bin/python -m pytest tests/integration/vllm/inside.py -k observe
"""

import gc
from concurrent.futures import Future
from contextlib import ExitStack, closing
from itertools import count
from types import SimpleNamespace

import pytest

from baton.errors import StartupError
from tests.support.cluster import Cluster, wait_until
from tests.support.collector import Collector
from tests.support.fakes import vllm_config
from tests.support.fakes.vllm_engine import Replica

# isort: split
import vllm
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.request import RequestStatus

_MODELS = count()


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, collector):
    folder = tmp_path_factory.mktemp("cluster")
    config = folder / "baton.yaml"
    config.write_text("tenants: {small: {kv_quota_tokens: 640}}")
    with Cluster(folder, env=collector.env, config=config, max_wait_s=600) as cluster:
        cluster.wait_ready()
        yield cluster


@pytest.fixture
def model():
    """Each test has its own, and so a core of its own."""
    return f"model-{next(_MODELS)}"


@pytest.fixture
def start(cluster, model, monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda *_: 0)  # each engine would go through the whole heap
    with ExitStack() as stack:

        def start(name="a", *, baton=None, by_hand=False, **options):
            settings = {"name": f"{model}-{name}", "served_model_name": model} | (baton or {})
            replica = Replica(cluster.address, baton=settings, **options)
            stack.enter_context(closing(replica) if by_hand else replica)
            replica.wait_attached()
            return replica

        yield start


def fill(replica, requests, prompt_tokens=40, max_tokens=600, name="low", **fields):
    """Starts background answers, and waits until each is under way."""
    answers = [
        replica.submit(f"{name}-{index}", prompt_tokens, max_tokens, priority=10, **fields)
        for index in range(requests)
    ]
    wait_until(lambda: all(answer.token_ids for answer in answers), "the answers to begin")
    return answers


def assert_right(replica, *answers):
    replica.device.step_s = 0
    wait_until(lambda: all(answer.finish_reason for answer in answers), "the answers to end")
    for answer in answers:
        assert (answer.finish_reason, answer.token_ids) == ("length", answer.expected())


def preemptions(answers):
    return sum(answer.request.num_preemptions for answer in answers)


def state_of(cluster, model, request_id):
    request = cluster.requests(model).get(request_id)
    return request and request.state


def slowly(replica):
    """Leaves a loaded machine the time to act while the answers are live, and saves its CPU."""
    replica.device.step_s = 0.05


@pytest.mark.parametrize(
    "options",
    [{}, {"async_scheduling": False}, {"policy": "fcfs"}],
    ids=["async", "sync", "fcfs"],
)
def test_an_urgent_request_takes_a_slot_and_its_victim_survives(start, cluster, model, options):
    replica = start(max_num_seqs=4, **options)
    slowly(replica)
    lows = fill(replica, 4)
    urgent = replica.submit("urgent", 100, 2)
    wait_until(lambda: urgent.finish_reason)
    assert not any(low.finish_reason for low in lows)
    assert_right(replica, urgent, *lows)
    assert preemptions(lows) == cluster.state(model).preemptions == 1
    cluster.wait_idle(model)


@pytest.mark.parametrize("room", [{"max_num_seqs": 4}, {"kv_blocks": 4 * 44}], ids=["slots", "kv"])
def test_it_waits_two_steps_if_baton_answers_within_a_step(start, room):
    replica = start(by_hand=True, step_ms=50, **room)
    lows = [replica.submit(f"low-{index}", 500, 200, priority=10) for index in range(4)]
    wait_until(lambda: replica.step() or all(low.token_ids for low in lows))
    replica.submit("urgent", 1000, 2)
    for _ in range(2):
        replica.step()
        wait_until(lambda: replica.scheduler.network.epoch.orders, "Baton's answer")
    replica.step()
    assert replica.steps_waited("urgent") == 2


def test_without_the_plug_in_it_waits_for_an_answer_to_end():
    with Replica(max_num_seqs=4) as replica:
        slowly(replica)
        lows = fill(replica, 4)
        urgent = replica.submit("urgent", 100, 2)
        assert_right(replica, urgent, *lows)
        assert preemptions(lows) == 0
        assert replica.device.started_at["urgent"] >= 600


def test_an_urgent_request_takes_kv_and_its_victims_survive(start, cluster, model):
    replica = start(kv_blocks=4 * 44, max_num_seqs=64)
    slowly(replica)
    lows = fill(replica, 4, prompt_tokens=500, max_tokens=200)
    urgent = replica.submit("urgent", 1000, 2)
    wait_until(lambda: urgent.finish_reason)
    assert not any(low.finish_reason for low in lows)
    assert_right(replica, urgent, *lows)
    assert preemptions(lows) >= 1
    cluster.wait_idle(model)


def test_what_vllm_preempts_by_itself_waits_to_be_admitted_again(start, cluster, model):
    replica = start(kv_blocks=80, baton={"kv_overcommit": 50}, step_ms=0)
    answers = [replica.submit(f"r-{index}", 200, 300) for index in range(5)]
    assert_right(replica, *answers)
    assert preemptions(answers) > 0
    cluster.wait_idle(model)


def test_requests_that_share_a_prefix_run_together(start):
    replica = start(kv_blocks=128)
    slowly(replica)
    answers = fill(replica, 8, prompt_tokens=8, max_tokens=100, prefix=range(800))
    assert not any(answer.finish_reason for answer in answers)
    assert_right(replica, *answers)


def test_prompts_that_are_computed_side_by_side_are_charged_for_their_copies(start, cluster, model):
    replica = start(by_hand=True, step_ms=0, long_prefill_token_threshold=128)

    def uncharged_blocks(*names):
        answers = [replica.submit(name, 8, 200, prefix=range(800)) for name in names]
        wait_until(lambda: replica.step() or all(answer.token_ids for answer in answers))
        pool = replica.scheduler.kv_cache_manager.block_pool
        used = pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()
        return used - cluster.state(model).workers[0].kv_blocks_used

    assert uncharged_blocks("a", "b", "c", "d") <= 0
    before = cluster.state(model).workers[0].kv_blocks_used
    uncharged_blocks("e", "f", "g", "h")  # these find the whole prefix in the cache
    assert cluster.state(model).workers[0].kv_blocks_used - before < 2 * 800 / 16


def test_a_reset_of_the_prefix_cache_strands_nobody(start, cluster, model):
    replica = start()
    slowly(replica)
    answers = fill(replica, 3)
    assert replica.call(lambda: replica.scheduler.reset_prefix_cache(reset_running_requests=True))
    assert_right(replica, *answers)
    cluster.wait_idle(model)


def test_a_tenants_quota_holds_across_replicas(start, cluster, model):
    first, second = start("a"), start("b")
    slowly(first)
    small = {"baton_tenant": "small"}
    (running,) = fill(first, 1, 300, 340, xargs=small)
    held = second.submit("held", 300, 340, xargs=small, priority=10)
    wait_until(lambda: state_of(cluster, model, "held") == "queued")
    assert_right(second, second.submit("other", 40, 20, xargs={"baton_tenant": "other"}))
    assert not held.token_ids
    assert second.call(second.scheduler.get_request_counts) == (0, 1)
    assert_right(second, second.submit("urgent", 500, 5, xargs=small))
    assert_right(first, running)
    assert_right(second, held)
    assert preemptions([running]) == 1  # for a request on the other replica


def test_an_urgent_request_preempts_on_its_own_replica_only(start):
    first, second = start("a", max_num_seqs=2), start("b", max_num_seqs=2)
    slowly(first), slowly(second)
    here, there = fill(first, 2, name="here"), fill(second, 2, name="there")
    urgent = first.submit("urgent", 40, 2)
    wait_until(lambda: urgent.finish_reason)
    assert_right(first, urgent, *here)
    assert_right(second, *there)
    assert (preemptions(here), preemptions(there)) == (1, 0)


def test_an_observer_changes_nothing_and_baton_records_what_it_would_do(start, cluster, model):
    replica = start(max_num_seqs=2, baton={"observe": True})
    slowly(replica)
    lows = fill(replica, 2)
    urgent = replica.submit("urgent", 40, 2, xargs={"baton_ttft_slo_ms": "soon"})
    wait_until(lambda: state_of(cluster, model, "urgent") == "prefilling")
    assert cluster.state(model).preemptions == 1
    assert_right(replica, urgent, *lows)
    assert preemptions(lows) == 0
    assert replica.device.started_at["urgent"] >= 600
    cluster.wait_idle(model)


def test_aborts_of_held_and_running_requests_free_their_room(start, cluster, model):
    replica = start(max_num_seqs=1)
    slowly(replica)
    fill(replica, 1)
    replica.submit("held", 40, 600, priority=10)
    last = replica.submit("last", 40, 5, priority=10)
    wait_until(lambda: len(cluster.requests(model)) == 3)
    replica.abort("held"), replica.abort("low-0")
    assert_right(replica, last)
    cluster.wait_idle(model)
    assert "held" not in replica.device.started_at
    wait_until(lambda: not replica.call(replica.scheduler.has_requests))


def test_a_request_keeps_waiting_for_its_grammar_and_can_be_evicted_meanwhile(
    start, cluster, model
):
    replica = start(max_num_seqs=1)
    sampling = vllm_config.make_sampling(5, structured_outputs=StructuredOutputsParams(regex="a"))
    request = vllm_config.make_request("grammar", [1, 2, 3], sampling, priority=10)
    request.structured_output_request.grammar = compiled = Future()
    answer = replica.add(request)
    wait_until(lambda: state_of(cluster, model, "grammar") == "prefilling")
    assert_right(replica, replica.submit("urgent", 40, 5))
    assert request.status == RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
    compiled.set_exception(ValueError("no such grammar"))
    wait_until(lambda: answer.finish_reason)
    assert "no such grammar" in answer.error.message
    cluster.wait_idle(model)


def test_a_request_whose_kv_is_being_loaded_yields_once_it_has_arrived(start, cluster, model):
    replica = start(max_num_seqs=1)
    scheduler, real_handle = replica.scheduler, replica.scheduler._handle_blocked_waiting_request
    loading = SimpleNamespace(done=False)

    def handle(request):
        """Stands in for a connector that finds nothing in the end."""
        if request.request_id == "remote":
            waits = not loading.done
            request.status = (
                RequestStatus.WAITING_FOR_REMOTE_KVS if waits else RequestStatus.WAITING
            )
            return not waits
        return real_handle(request)

    scheduler._handle_blocked_waiting_request = handle
    slowly(replica)
    remote = replica.submit("remote", 40, 600, priority=10)
    wait_until(lambda: remote.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    urgent = replica.submit("urgent", 40, 2)
    wait_until(lambda: scheduler._admission._evicting)
    assert not urgent.token_ids
    loading.done = True
    wait_until(lambda: urgent.finish_reason)
    assert not remote.finish_reason
    assert_right(replica, urgent, remote)


def test_a_request_joins_its_callers_trace_under_the_id_that_its_client_knows(start, collector):
    replica = start()
    trace_id = "4bf92f3577b34da6a3ce929d0e0e4736"
    headers = {"traceparent": f"00-{trace_id}-00f067aa0ba902b7-01"}
    xargs = {"baton_tenant": "acme", "baton_ttft_slo_ms": 250}
    answer = replica.submit("chatcmpl-7-0a1b2c3d", 40, 9, xargs=xargs, trace_headers=headers)
    assert_right(replica, answer)
    trace = collector.wait_for(trace_id)
    assert trace.root.parent_id == "00f067aa0ba902b7"
    assert trace.names == ["baton.queue", "baton.prefill", "baton.decode"]
    expected = {
        "gen_ai.response.id": "chatcmpl-7",
        "gen_ai.usage.input_tokens": 40,
        "gen_ai.usage.output_tokens": 9,
        "baton.tenant": "acme",
        "baton.ttft_slo_ms": 250,
    }
    assert expected.items() <= trace.root.attributes.items()


def test_shutting_down_ends_its_requests_and_its_thread(start, cluster, model):
    replica = start(max_num_seqs=1)
    slowly(replica)
    fill(replica, 1)
    held = replica.submit("held", 40, 600, priority=10)
    wait_until(lambda: len(cluster.requests(model)) == 2)
    replica.close()
    assert held.finish_reason == "abort"
    wait_until(lambda: not cluster.state(model).workers)
    wait_until(lambda: not replica.scheduler.network._thread.is_alive())
    cluster.wait_idle(model)


def test_another_version_of_vllm_is_refused_unless_allowed(start, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.36.0")
    with pytest.raises(StartupError, match=r"untested with vLLM 0\.36\.0.*BATON_ALLOW_UNTESTED=1"):
        start()
    monkeypatch.setenv("BATON_ALLOW_UNTESTED", "1")
    replica = start()
    assert_right(replica, replica.submit("a", 40, 5))


def test_vllm_carries_on_without_baton_and_a_new_baton_takes_over(start, cluster, model):
    replica = start(max_num_seqs=2)
    slowly(replica)
    lows = fill(replica, 2)
    held = replica.submit("held", 40, 5, priority=10)
    wait_until(lambda: state_of(cluster, model, "held") == "queued")
    cluster.scheduler.kill()
    replica.abort("low-0")
    wait_until(lambda: held.finish_reason)

    replica.device.step_s = 0.2
    lows = [lows[1], *fill(replica, 1, name="alone")]
    lows.append(replica.submit("queued", 40, 5, priority=10))
    cluster.scheduler.start()
    cluster.wait_ready()
    replica.wait_attached()
    wait_until(lambda: state_of(cluster, model, "queued") == "queued")
    slowly(replica)
    urgent = replica.submit("urgent", 40, 2)
    wait_until(lambda: urgent.finish_reason)
    assert not any(low.finish_reason for low in lows)
    assert_right(replica, held, urgent, *lows)
    assert preemptions(lows) == 1
    cluster.wait_idle(model)
