"""Usage beside what clients were told, while real processes are preempted, killed and stopped."""

import json
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

import pytest

from tests.support.cluster import Cluster, read_tokens, run_baton, wait_until
from tests.support.rigs.usage_rig import summed, told
from worker_runtime.toy import reference_answer

PROMPT = "a prompt that fills several blocks of KV, and a little of the next"
LONG = {"max_tokens": 400, "ignore_eos": True}
JSON = {"Content-Type": "application/json"}


def complete(gateway, tenant, priority, **fields):
    body = LONG | {"prompt": PROMPT, "tenant": tenant, "priority": priority} | fields
    request = Request(f"{gateway.url}/v1/completions", json.dumps(body).encode(), JSON)
    with urlopen(request, timeout=300) as reply:
        return json.load(reply)["usage"]


def by_tenant(gateway):
    done = run_baton("usage", "--json", "--by=tenant", f"--gateway={gateway.url}")
    assert done.returncode == 0 and not done.stderr, done.stderr
    return {row["tenant"]: summed([row]) for row in json.loads(done.stdout)["usage"]}


def check_usage_is_what_clients_were_told(folder, database_url):
    with Cluster(folder) as cluster, ThreadPoolExecutor(8) as threads:
        for _ in range(2):
            cluster.add("decode", mixed=True, toy_step_ms=2, max_sequences=2)
        gateways = [cluster.add_gateway(database=database_url) for _ in range(2)]
        cluster.wait_ready()
        client, expected = cluster.client, defaultdict(Counter)
        stop = [chr(each) for each in reference_answer(PROMPT, 60, ignore_eos=True) if each < 128][
            -1
        ]

        def fill_slots():
            """These are longer than their credit, so they stay until they are read."""
            options = {"tenant": "grpc", "priority": 10, "max_tokens": 1200, "ignore_eos": True}
            streams = [client.generate(f"{PROMPT} {n}", **options) for n in range(4)]
            return [stream for stream in streams if read_tokens(stream, 2)]

        streams = fill_slots()
        calls = [
            (tenant, threads.submit(complete, gateway, tenant, priority, **fields))
            for gateway in gateways
            for tenant, priority, fields in [
                ("plain", 0, {}),
                ("choices", 0, {"n": 3, "temperature": 1, "max_tokens": 100}),
                ("stop", -5, {"stop": stop, "temperature": 0}),
            ]
        ]
        wait_until(lambda: cluster.state().preemptions, "a preemption")
        busy = wait_until(lambda: [w.name for w in cluster.state().workers if w.sequences])
        cluster.workers[busy[0]].restart()
        for tenant, call in calls:
            expected[tenant] += told(call.result())
        expected["grpc"] += told(*(stream.result().usage for stream in streams))
        assert expected["stop"]["output_tokens"] <= 2 * 60
        preemptions = cluster.state().preemptions
        assert [by_tenant(gateway) for gateway in gateways] == [expected] * 2

        cluster.wait_ready()
        streams = fill_slots()
        assert cluster.scheduler.stop() == 0
        assert "lost" not in cluster.scheduler.log()
        cluster.scheduler.start()
        expected["grpc"] += told(*(stream.result().usage for stream in streams))
        gateways[0].kill()
        assert by_tenant(gateways[1]) == expected
        print(f"{preemptions} preemptions; {sum(expected.values(), Counter())}")


@pytest.mark.slow
def test_usage_is_what_clients_were_told(tmp_path, database_url):
    check_usage_is_what_clients_were_told(tmp_path, database_url)
