"""The Compose files, as docker-compose reads them. No engine is needed, or called."""

import contextlib
import json
import os
import subprocess
import urllib.request
from functools import partial
from pathlib import Path

import pytest
import yaml

from tests.support.cluster import HOST, wait_until
from tests.support.collector import Collector
from tests.support.databases import PASSWORD
from tests.support.kube.containers import Container
from tests.support.kube.control_plane import ROOT, tool

pytestmark = pytest.mark.integration

DEPLOY = ROOT / "deploy"


def services_of(folder, *files, **env) -> dict:
    no_engine = {"DOCKER_HOST": f"unix://{folder}/none", "HOME": str(folder), "PATH": os.defpath}
    flags = [f"--file={DEPLOY / file}" for file in files]
    command = [tool("docker-compose"), *flags, "config", "--format=json"]
    done = subprocess.run(command, env=no_engine | env, capture_output=True, text=True)
    assert done.returncode == 0 and not done.stderr, done.stderr
    return json.loads(done.stdout)["services"]


def test_ports_stay_on_loopback_and_every_file_is_there(tmp_path):
    services = services_of(tmp_path, "compose.yaml")
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {HOST}
    volumes = [volume for service in services.values() for volume in service.get("volumes", ())]
    builds = [service["build"] for service in services.values() if "build" in service]
    files = [Path(volume["source"]) for volume in volumes if volume["type"] == "bind"]
    files += [Path(build["context"], build["dockerfile"]) for build in builds]
    assert len(files) == 9 and [file for file in files if not file.is_file()] == []
    (job,) = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())["scrape_configs"]
    name, port = job["static_configs"][0]["targets"][0].split(":")
    assert f"--http-port={port}" in services[name]["command"]


def test_the_gpu_file_changes_only_the_workers_devices(tmp_path):
    cpu = services_of(tmp_path, "compose.yaml")
    gpu = services_of(tmp_path, "compose.yaml", "compose.gpu.yaml", DECODE_GPU="1")
    for name, index in (("prefill", "0"), ("decode", "1")):
        (device,) = gpu[name].pop("deploy")["resources"]["reservations"]["devices"]
        assert device == {"driver": "nvidia", "device_ids": [index], "capabilities": ["gpu"]}
        cpu[name]["environment"] |= {"BATON_DEVICE": "cuda", "BATON_MEMORY_SHARE": "0.5"}
    assert gpu == cpu


def test_the_very_commands_become_healthy_answer_and_send_their_spans(tmp_path, postgres):
    services = services_of(tmp_path, "compose.yaml", BATON_MODEL="toy", POSTGRES_PASSWORD=PASSWORD)
    assert services["postgres"]["environment"] == {
        "POSTGRES_USER": "baton",
        "POSTGRES_PASSWORD": PASSWORD,
    }
    containers = {name: Container(name) for name in services if "build" in services[name]}
    with Collector() as collector, contextlib.ExitStack() as stack:
        for name, container in containers.items():
            stack.callback(container.close)
            container.swaps["scheduler:50051"] = containers["scheduler"].address(50051)
            container.swaps["http://jaeger:4317"] = collector.env["OTEL_EXPORTER_OTLP_ENDPOINT"]
            container.swaps["postgres:5432/baton"] = f"{HOST}:{postgres.port}/postgres"
            container.start(services[name]["command"], services[name]["environment"], tmp_path)
        for name in ("prefill", "decode", "gateway"):
            _, *check = services[name]["healthcheck"]["test"]
            containers[name].wait_for(partial(containers[name].passes, check), "health check")
        body = {
            "messages": [{"role": "user", "content": "Hi"}],
            "max_tokens": 5,
            "ignore_eos": True,
        }
        url = f"http://{containers['gateway'].address(8080)}/v1/chat/completions"
        with urllib.request.urlopen(url, json.dumps(body | {"model": "toy"}).encode()) as response:
            assert json.load(response)["usage"]["completion_tokens"] == 5
        with urllib.request.urlopen(url.replace("chat/completions", "files")) as response:
            assert json.load(response)["data"] == []
        assert f"postgresql://{HOST}:{postgres.port}" in containers["gateway"].part.log()
        wait_until(lambda: collector.spans, "spans")
