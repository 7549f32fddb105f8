import pytest

from baton.adapter.capacity import LimitFinder
from baton.adapter.dialects.metrics import ServerLoad, read_load
from tests.support.fakes import mock_servers as mock
from tests.support.fakes.mock_servers import reference
from tests.support.rigs.adapter_rig import read_tokens


async def test_a_queue_inside_the_server_lowers_the_limit_and_urgent_work_cuts_in(cluster, caplog):
    server = await cluster.add(mock.Vllm())
    server.max_running = 2
    server.hold(b"slow", after=2)
    slow = [cluster.client.generate("slow", priority=10, max_tokens=8) for _ in range(2)]
    for stream in slow:
        await read_tokens(stream, 2)
    slow += [cluster.client.generate("slow", priority=10, max_tokens=8) for _ in range(2)]

    urgent = await cluster.client.generate("now", priority=0, max_tokens=3).result()

    assert urgent.token_ids == reference(b"now", 3)
    assert (await cluster.workers())["engine"].max_sequences == 2
    assert "at most 2 sequences at once, so the limit is lowered from 256" in caplog.text
    server.let_go()
    assert [(await each.result()).token_ids for each in slow] == [reference(b"slow", 8)] * 4


def full(step, **changes):
    return ServerLoad(8, True, 0.5, steps=10 * step, output_tokens=80 * step)._replace(**changes)


@pytest.mark.parametrize(
    ("load", "writing", "prompt", "limit"),
    [
        pytest.param(full, 8, 10, 8, id="streams"),
        pytest.param(full, 0, 10, 8, id="whole replies"),
        pytest.param(lambda n: full(n, output_tokens=70 * n), 7, 10, None, id="a long prompt"),
        pytest.param(lambda n: full(n, kv_share=0.99), 8, 10, None, id="no KV"),
        pytest.param(full, 8, 600, None, id="no KV for the next prompt"),
        pytest.param(lambda n: full(n, has_queue=n % 3 > 0), 8, 10, None, id="arrivals"),
        pytest.param(lambda n: full(n, running=8 if n else 9), 8, 10, None, id="it has run more"),
    ],
)
def test_only_a_queue_that_nothing_else_explains_shows_a_limit(load, writing, prompt, limit):
    finder = LimitFinder(kv_tokens=1000)
    found = {finder.observe(load(step), writing, prompt) for step in range(20)}
    assert found == {None, limit}


def test_the_load_is_summed_over_engines_and_leaves_out_deferred_requests():
    text = """# TYPE vllm:generation_tokens_total counter
vllm:generation_tokens_total{engine="0"} 30.0
vllm:iteration_tokens_total_count{engine="0"} 10.0
vllm:kv_cache_usage_perc{engine="0"} 0.25
vllm:num_requests_running{engine="0"} 3.0
vllm:num_requests_running{engine="1"} 2.0
vllm:num_requests_waiting{engine="0"} 4.0
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 0.0
vllm:num_requests_waiting_by_reason{engine="0",reason="deferred"} 4.0
"""
    assert read_load(text) == ServerLoad(5, False, 0.25, 10, 30)
    assert read_load(text.replace("0.0\nvllm:num", "1.0\nvllm:num")).has_queue
    assert read_load("") is None
