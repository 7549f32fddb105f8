"""The chart and the election, against a real kube-apiserver."""

import asyncio
import base64
import json
import re
import signal
import ssl
import urllib.request
from functools import partial

import pytest
import yaml

from baton.client import AsyncClient, Tls
from scheduler_svc.server import LeaseSettings
from scheduler_svc.server.election.lease import LeaseError, open_lease
from tests.compatibility.release import extract
from tests.support.cluster import wait_until
from tests.support.kube.control_plane import CHART, ControlPlane
from tests.support.kube.release import Release
from tests.support.rigs.secured import Authority, outcome
from tests.support.steady_load import SteadyLoad

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("kubernetes")]

SECURED = {
    "model": "toy",
    "keys": {"tenants": {"search": {"mostUrgentPriority": -10}}},
    "tls": {"existingSecret": "links", "requireClientCert": True},
    "scheduler": {"settings": {"tenants": {"search": {"weight": 2}}}},
    "gateway": {"replicas": 1, "httpsSecret": "https"},
    "workers": {"gpu": "", "settings": {"toy_step_ms": 10, "kv_tokens": 1_000_000}},
}
SMALLEST = {"scheduler": {"replicas": 1}, "prefill": {"replicas": 0}, "workers": {"gpu": ""}}
LARGEST = {
    "images": {"pullSecrets": ["pull"]},
    "env": [{"name": "OTEL_TRACES_SAMPLER", "value": "always_off"}],
    "keys": {"existingSecret": "own"},
    "tls": {"existingSecret": "links"},
    "scheduler": {"replicas": 3, "nodeSelector": {"pool": "cpu"}},
    "gateway": {"service": {"type": "LoadBalancer", "annotations": {"internal": "true"}}},
    "workers": {
        "hubTokenSecret": "hub",
        "cache": {"persistentVolumeClaim": {"claimName": "models"}},
        "volumes": [{"name": "scratch", "emptyDir": {}}],
        "volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}],
        "maxSurge": 0,
        "maxUnavailable": "25%",
    },
    "decode": {"replicas": 2, "maxReplicas": 16, "gpu": "nvidia.com/mig-3g.40gb"},
    "autoscaling": {"with": "hpa"},
    "networkPolicy": {"clients": [], "monitoring": []},
}
WATCHED = {
    "autoscaling": {"with": "keda", "prometheusUrl": "http://prometheus:9090"},
    "serviceMonitor": {"enabled": True, "byTenant": True},
    "tls": {"existingSecret": "links"},
    "scheduler": {"settings": {"higher-priority-first": True, "lending": False}},
    "gateway": {"settings": {"max-body-mib": 1}},
}
POSTGRES = {"database": {"existingSecret": "pg", "secretKey": "uri"}}
SQLITE = {"database": {"existingClaim": "data"}, "gateway": {"replicas": 1}}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("plane")) as plane:
        yield plane


def render(plane, values, chart=CHART) -> dict:
    done = plane.helm("template", "baton", chart, "-n", "llm", values=values)
    assert done.returncode == 0, done.stderr
    found = filter(None, yaml.load_all(done.stdout, yaml.CSafeLoader))
    return {f"{each['kind']}/{each['metadata']['name']}": each for each in found}


def pod_of(objects, part):
    return objects[f"Deployment/baton-{part}"]["spec"]["template"]


def test_helm_lint_passes(plane):
    done = plane.helm("lint", "--strict", CHART)
    assert done.returncode == 0, done.stdout


def test_the_server_accepts_each_variant_and_its_pods_and_upgrades_keep_the_keys(plane):
    plane.add_namespace("variants")
    keys = []
    for values, deployments in (({}, 4), (SMALLEST | SQLITE, 3), (LARGEST | POSTGRES, 4)):
        plane.install("variants", values)
        keys.append(plane.objects("variants", "secrets").get("baton-keys", {}).get("data"))
        found = plane.objects("variants", "deployments", "apps/v1")
        assert len(found) == deployments
        for name, deployment in found.items():
            pod = deployment["spec"]["template"]
            pod["metadata"]["name"] = name
            plane.call("/api/v1/namespaces/variants/pods?dryRun=All", pod)
    assert keys[0] == keys[1] and len(set(keys[0].values())) == 6 and keys[2] is None

    scalers = plane.objects("variants", "horizontalpodautoscalers", "autoscaling/v2")
    scaler = scalers["baton-decode"]["spec"]
    assert (scaler["minReplicas"], scaler["maxReplicas"]) == (2, 16)
    labels = scaler["metrics"][0]["external"]["metric"]["selector"]["matchLabels"]
    assert labels == {"role": "decode", "service": "baton-scheduler"}
    (decode,) = found["baton-decode"]["spec"]["template"]["spec"]["containers"]
    assert decode["resources"]["limits"] == {"nvidia.com/mig-3g.40gb": "1"}
    policies = plane.objects("variants", "networkpolicies", "networking.k8s.io/v1")
    rules = [rule for each in policies.values() for rule in each["spec"].get("ingress", ())]
    assert len(rules) == 3 and all(rule["from"] for rule in rules)


def test_workers_stay_when_autoscaling_is_turned_on_and_at_later_upgrades(plane):
    plane.add_namespace("scaling")
    decode = "/apis/apps/v1/namespaces/scaling/deployments/baton-decode"
    values = {"decode": {"replicas": 3, "maxReplicas": 8}}
    plane.install("scaling", values)
    values["autoscaling"] = {"with": "hpa"}
    plane.install("scaling", values)
    assert plane.call(decode)["spec"]["replicas"] == 3
    plane.call(f"{decode}/scale", {"spec": {"replicas": 6}}, "PATCH")  # as the autoscaler would
    plane.install("scaling", values)
    assert plane.call(decode)["spec"]["replicas"] == 6


def test_a_scheduler_with_no_lease_never_runs_beside_another(plane):
    plane.add_namespace("growing")
    strategies = []
    for replicas in (1, 2, 2, 1):
        plane.install("growing", {"scheduler": {"replicas": replicas}})
        found = plane.objects("growing", "deployments", "apps/v1")
        strategies.append(found["baton-scheduler"]["spec"]["strategy"]["type"])
    assert strategies == ["Recreate", "Recreate", "RollingUpdate", "Recreate"]


def test_a_roles_values_override_the_workers_however_a_setting_is_spelt(plane):
    values = {
        "scheduler": {"settings": {"api-keys": [{"key_env": "MORE", "tenant": "more"}]}},
        "workers": {"replicas": 3, "settings": {"kv-transport": "auto", "max_sequences": 8}},
        "decode": {"replicas": 5, "settings": {"max-sequences": 2}},
    }
    objects = render(plane, values)
    scheduler, prefill, decode = (
        yaml.safe_load(objects[f"ConfigMap/baton-{part}"]["data"]["baton.yaml"])
        for part in ("scheduler", "prefill", "decode")
    )
    assert [key["tenant"] for key in scheduler["api_keys"]] == ["more", "default"]
    assert prefill == {"device": "cuda", "kv_transport": "auto", "max_sequences": 8}
    assert decode == prefill | {"max_sequences": 2}
    roles = [objects[f"Deployment/baton-{part}"] for part in ("prefill", "decode")]
    assert [role["spec"]["replicas"] for role in roles] == [3, 5]


def test_keda_asks_for_the_served_model_and_the_role(plane):
    values = {
        "autoscaling": {"with": "keda", "prometheusUrl": "http://prometheus:9090"},
        "workers": {"settings": {"served_model_name": 'a/"b"'}},
    }
    (trigger,) = render(plane, values)["ScaledObject/baton-prefill"]["spec"]["triggers"]
    assert trigger["metadata"]["query"] == (
        r'max(baton_workers_wanted{model="a/\"b\"",namespace="llm",role="prefill",'
        'service="baton-scheduler"})'
    )


def test_only_a_change_that_needs_it_restarts_the_schedulers(plane):
    before, tenants, policy = (
        pod_of(render(plane, {"scheduler": {"settings": settings}}), "scheduler")
        for settings in ({}, {"tenants": {"a": {"weight": 2}}}, {"policy": "fcfs"})
    )
    assert before == tenants != policy


def test_a_released_values_file_installs_what_it_did(plane, tmp_path):
    released = extract(tmp_path) / "deploy/helm/baton"
    defaults = yaml.safe_load((released / "values.yaml").read_text())
    for values in ({}, defaults, SECURED, SMALLEST, LARGEST, WATCHED):
        before, after = render(plane, values, released), render(plane, values)
        for objects in (before, after):
            if keys := objects.get("Secret/baton-keys"):  # the values are random
                keys["data"] = keys["data"].keys() - {"usage", "batch"}
        assert take_variable(after, "gateway", "BATON_DATABASE") == {"value": "none"}
        assert after["Deployment/baton-gateway"]["spec"]["strategy"].pop("type") == "RollingUpdate"
        for added in (
            take_variable(after, "gateway", "BATON_USAGE_KEY"),
            take_variable(after, "scheduler", "BATON_USAGE_KEY"),
            take_variable(after, "scheduler", "BATON_BATCH_SECRET"),
        ):
            assert added["valueFrom"]["secretKeyRef"]["optional"]  # a Secret from then lacks it
        for part in ("prefill", "decode"):
            if f"Deployment/baton-{part}" in after:  # it asks for no more memory than it did
                cache_gib = take_variable(after, part, "BATON_HOST_CACHE_GIB").get("value", 0)
                assert float(cache_gib) <= 0.01
        assert after == before


def take_variable(objects, part, name):
    (container,) = pod_of(objects, part)["spec"]["containers"]
    found = [entry for entry in container["env"] if entry["name"] == name]
    container["env"] = [entry for entry in container["env"] if entry not in found]
    return {key: value for entry in found for key, value in entry.items() if key != "name"}


def test_only_gateways_get_the_database_and_two_never_have_one_sqlite_file(plane):
    shared, alone = render(plane, POSTGRES), render(plane, SQLITE)
    url = take_variable(shared, "gateway", "BATON_DATABASE")
    assert url == {"valueFrom": {"secretKeyRef": {"name": "pg", "key": "uri"}}}
    assert '"pg"' not in json.dumps(shared)
    assert take_variable(alone, "gateway", "BATON_DATABASE")["value"].startswith("sqlite:")
    assert alone["Deployment/baton-gateway"]["spec"]["strategy"] == {"type": "Recreate"}


def test_a_workers_host_cache_follows_its_memory_request(plane):
    for memory, settings, expected in (
        ("64Gi", {}, "28"),
        ("5120Mi", {"host-swap-gib": 0}, "2.5"),
        (32 * 2**30, {}, "12"),
        ("8Gi", {}, "0.01"),
        ("4Gi", {}, "0"),
        ("64Gi", {"host-cache-gib": 0}, None),
    ):
        workers = {"resources": {"requests": {"memory": memory}}, "settings": settings}
        objects = render(plane, {"workers": workers})
        assert take_variable(objects, "decode", "BATON_HOST_CACHE_GIB").get("value") == expected


def settings_of(objects, part):
    return yaml.safe_load(objects[f"ConfigMap/baton-{part}"]["data"]["baton.yaml"])


def test_a_cell_overrides_the_values_for_itself_alone(plane):
    own = {
        "name": "b",
        "model": "other",
        "scheduler": {"replicas": 1, "settings": {"lending": True}},
        "workers": {"gpu": "", "settings": {"max-sequences": 2}},
        "prefill": {"replicas": 0},
    }
    shared = {"workers": {"settings": {"max_sequences": 8}}, "prefill": {"replicas": 2}}
    objects = render(plane, WATCHED | shared | {"cells": [own, {"name": "a"}]})
    deployments = {name.partition("-")[2] for name in objects if name.startswith("Deployment")}
    assert deployments == {
        *("gateway", "a-scheduler", "a-prefill", "a-decode", "b-scheduler", "b-decode")
    }
    a, b = (settings_of(objects, f"{cell}-decode") for cell in "ab")
    assert a == {"device": "cuda", "kv_transport": "grpc", "max_sequences": 8}
    assert b == {"device": "cpu", "kv_transport": "grpc", "max_sequences": 2}
    assert [settings_of(objects, f"{cell}-scheduler")["lending"] for cell in "ab"] == [False, True]
    (worker,) = pod_of(objects, "b-decode")["spec"]["containers"]
    assert {"--model=other", "--mixed"} <= {*worker["args"]}
    assert {"name": "BATON_SCHEDULER", "value": "baton-b-scheduler:50051"} in worker["env"]
    (scheduler,) = pod_of(objects, "a-scheduler")["spec"]["containers"]
    assert "--lease=llm/baton-a-scheduler" in scheduler["args"]
    assert objects["Role/baton-a-scheduler"]["rules"][0]["resourceNames"] == ["baton-a-scheduler"]
    (trigger,) = objects["ScaledObject/baton-b-decode"]["spec"]["triggers"]
    assert 'service="baton-b-scheduler"' in trigger["metadata"]["query"]
    assert {"ServiceMonitor/baton-a-scheduler", "ServiceMonitor/baton-b-scheduler"} <= {*objects}
    assert '["b-prefill", "b-decode"]' in json.dumps(objects["NetworkPolicy/baton-b-decode"])


def test_cells_are_added_and_drained_with_no_restart_and_select_only_their_own_pods(plane):
    plane.add_namespace("cells")
    first, second = {"name": ""}, {"name": "b"}
    pods, lists = [], []
    for cells in ([], [first], [first, second], [first | {"draining": True}, second]):
        plane.install("cells", {"cells": cells})
        found = plane.objects("cells", "deployments", "apps/v1")
        pods.append({name: each["spec"]["template"] for name, each in found.items()})
        file = plane.objects("cells", "configmaps")["baton-gateway"]["data"]["baton.yaml"]
        lists.append(yaml.safe_load(file).get("cell"))
    old, new = "baton-scheduler:50051", "baton-b-scheduler:50051"
    assert lists == [None, [old], [old, new], [new]]
    assert [name for name in pods[0] if pods[0][name] != pods[1][name]] == ["baton-gateway"]
    assert pods[1].items() <= pods[2].items() and pods[2] == pods[3] and len(pods[3]) == 7
    for name, deployment in found.items():
        wanted = deployment["spec"]["selector"]["matchLabels"].items()
        assert [n for n, pod in pods[3].items() if wanted <= pod["metadata"]["labels"].items()] == [
            name
        ]


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"cells": [{"name": "a"}, {"name": "a"}]}, 'two cells are named "a"'),
        ({"cells": [{"name": "A b"}]}, "/cells/0/name"),
        ({"cells": [{"name": "a" * 50}]}, "is over 63 characters"),
        ({"cells": [{"name": "a", "decode": {"replica": 2}}]}, "replica"),
        ({"cells": [{"name": "a", "draining": True}]}, "every cell is draining"),
        (
            {"cells": [{"name": "a", "scheduler": {"settings": {"higher-priority-first": True}}}]},
            "must read priorities the same way",
        ),
        ({"gateway": {"settings": {"cell": ["a:1"]}}}, "the chart sets cell itself"),
        ({"database": {"existingClaim": "data"}}, "several gateways cannot share a SQLite file"),
        ({"database": {"existingClaim": "a", "existingSecret": "b"}}, "are both set"),
        ({"gateway": {"settings": {"database": "sqlite:///a"}}}, "the chart sets database itself"),
        ({"env": [{"name": "BATON_DATABASE", "value": "a"}]}, "sets BATON_DATABASE itself"),
        ({"decode": {"replica": 2}}, "replica"),
        ({"decode": {"replicas": 0}}, "/decode/replicas"),
        ({"scheduler": {"settings": {"http-port": 1}}}, "the chart sets http_port itself"),
        ({"tls": {"requireClientCert": True}}, "needs tls.existingSecret"),
        ({"autoscaling": {"with": "keda"}}, "needs autoscaling.prometheusUrl"),
        ({"autoscaling": {"with": "hpa"}, "decode": {"replicas": 5}}, "decode.maxReplicas is less"),
    ],
)
def test_values_that_cannot_work_are_refused(plane, values, complaint):
    done = plane.helm("template", "baton", CHART, values=values)
    assert done.returncode != 0 and complaint in done.stderr


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("pki"))


@pytest.fixture(scope="module")
def release(plane, authority, tmp_path_factory):
    plane.add_namespace("llm")
    for secret, name in (("links", "baton-scheduler"), ("https", "127.0.0.1")):
        tls = authority.issue(secret, name)
        files = {"ca.crt": tls.ca, "tls.crt": tls.cert, "tls.key": tls.key}
        data = {key: base64.b64encode(file.read_bytes()).decode() for key, file in files.items()}
        plane.call("/api/v1/namespaces/llm/secrets", {"metadata": {"name": secret}, "data": data})
    plane.install("llm", SECURED)
    with Release(plane, "llm", tmp_path_factory.mktemp("pods")) as release:
        yield release


@pytest.fixture
def trust(authority):
    context = ssl.create_default_context(cafile=authority.ca)
    context.check_hostname = False  # pods are called by address
    return context


@pytest.fixture
async def client(release, authority):
    own = authority.issue("client")
    tls = Tls(ca=own.ca, cert=own.cert, key=own.key, server_name="baton-scheduler")
    async with AsyncClient(
        release.address, api_key=release.key("tenant-search"), tls=tls
    ) as client:
        await client.wait_ready(timeout_s=150)
        yield client


def test_the_charts_commands_pass_its_probes_and_answer(release, trust):
    for pod in release.pods:
        for kind in ("startup", "readiness", "liveness"):
            if f"{kind}Probe" in pod.container:
                pod.wait_for(partial(pod.passes_probe, kind, trust), f"{kind} probe")
    (gateway,) = release.pods_of("gateway")
    body = {"model": "toy", "prompt": "Hello", "max_tokens": 5, "ignore_eos": True}
    request = urllib.request.Request(
        f"https://{gateway.address(8080)}/v1/completions", json.dumps(body).encode()
    )
    with pytest.raises(OSError, match="401"):
        urllib.request.urlopen(request, context=trust)
    request.add_header("Authorization", f"Bearer {release.key('tenant-default')}")
    with urllib.request.urlopen(request, context=trust) as response:
        assert json.load(response)["usage"]["completion_tokens"] == 5


def test_the_leader_serves_the_series_that_the_autoscalers_ask_for(release, trust):
    url = f"https://{release.roles()[0].address(8000)}/metrics"

    def roles():
        with urllib.request.urlopen(url, context=trust) as response:
            text = response.read().decode()
        return re.findall(r'^baton_workers_wanted{model="toy",role="(\w+)"}', text, re.MULTILINE)

    assert {*wait_until(roles, "the series")} == {"prefill", "decode", "mixed"}


async def test_the_role_reaches_no_other_lease(plane, release):
    kubeconfig = plane.kubeconfig_of("llm", "baton-scheduler")
    async with open_lease(LeaseSettings(lease="llm/other", kubeconfig=kubeconfig)) as lease:
        with pytest.raises(LeaseError, match="forbidden"):
            await lease.read()


async def test_no_answer_is_lost_when_the_leader_is_killed_under_load(release, client):
    leader, standby = await asyncio.to_thread(release.roles)
    before = release.lease()
    async with SteadyLoad(client, streams=8, answer_tokens=60) as load:
        await load.pause_after_s(leader.part.kill)
    after = release.lease()
    assert standby.listens() and load.answers >= 24
    assert after["holderIdentity"] in standby.part.log()
    assert after["leaseTransitions"] > before["leaseTransitions"]
    leader.part.start()


async def test_a_leader_stops_ordering_when_it_cannot_renew_or_its_lease_is_taken(
    plane, release, client
):
    def silence():
        wait_until(lambda: not any(pod.listens() for pod in release.schedulers), "no leader")
        look = asyncio.run_coroutine_threadsafe(outcome(client.cluster()), loop)
        assert "UNAVAILABLE" in look.result()

    def take_the_lease():
        release.lease(holderIdentity="another", leaseDurationSeconds=3600)
        silence()
        release.lease(holderIdentity="")

    def freeze_the_server():
        plane.server.send_signal(signal.SIGSTOP)
        try:
            silence()
        finally:
            plane.server.send_signal(signal.SIGCONT)

    loop = asyncio.get_running_loop()
    await asyncio.to_thread(release.roles)
    async with SteadyLoad(client, streams=4, answer_tokens=60) as load:
        await load.pause_after_s(take_the_lease)
        await load.pause_after_s(freeze_the_server)
    logs = "".join(pod.part.log() for pod in release.schedulers)
    assert "lost the lease, as another has taken it" in logs
    assert "lost the lease, as it could not be renewed for 8 s" in logs
    assert "Traceback" not in logs
