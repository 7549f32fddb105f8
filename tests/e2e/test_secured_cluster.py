"""Real processes, with mutual TLS and keys on every link."""

import json
import re
import signal
import subprocess
from dataclasses import replace

import grpc
import psutil
import pytest
import yaml

from baton.client import BatonError, Client, Tls
from baton.net.channels import open_blocking_channel
from baton.net.tls import Certificates
from baton.v1 import kv_pb2
from baton.v1.kv_pb2_grpc import KvServiceStub
from baton_cli.local.machine import reserve_port
from tests.support.cluster import BATON, Cluster, as_flags, run_baton, wait_until
from tests.support.commands import baton
from tests.support.rigs.secured import (
    ACME,
    GLOBEX,
    KEYS,
    OPERATOR,
    WORKER,
    Authority,
    point,
    tls_flags,
)
from worker_runtime.toy import reference_answer

PROMPT = "my-private-words, which are long enough to fill two blocks"


def answer(address, tls, key, **options):
    with Client(address, api_key=key, tls=tls) as client:
        client.wait_ready("toy")
        return client.generate(PROMPT, max_tokens=12, ignore_eos=True, **options).result()


def ask_for_kv(port, tls):
    certificates = tls and Certificates(tls)
    options = (("grpc.use_local_subchannel_pool", 1),)
    with open_blocking_channel(f"127.0.0.1:{port}", certificates, options) as channel:
        return KvServiceStub(channel).Locate.future(kv_pb2.LocateRequest(), timeout=30).code()


def test_a_secured_cluster_serves_and_rotates_its_secrets_with_no_restart(tmp_path):
    first, second = Authority(tmp_path / "first"), Authority(tmp_path / "second")
    old, new, data = first.issue(), second.issue(), tmp_path / "data"
    (first.folder / "worker").write_text(WORKER)
    (second.folder / "worker").write_text(WORKER + "-2")
    point(data, first.folder)
    mounted = Tls(ca=data / "ca.pem", cert=data / "node.pem", key=data / "node.key")
    shared = tls_flags(mounted) | {"tls_require_client_cert": True, "log_level": "debug"}
    shared["worker_key_file"] = data / "worker"
    config = tmp_path / "baton.yaml"
    config.write_text(yaml.safe_dump({"api_keys": KEYS["api_keys"]}))
    env, kv_port = {"BATON_OPERATOR_KEY": OPERATOR}, reserve_port("127.0.0.1", 0)
    flags = {"config": config, "lending": False, "max_waiting_tokens": 1000}
    with Cluster(tmp_path, env=env, **flags, **shared) as cluster:
        cluster.client.close()
        cluster.client = Client(cluster.address, api_key=OPERATOR, tls=old)
        prefill = cluster.add("prefill", kv_port=kv_port, **shared)
        decode = cluster.add("decode", kv_transport="grpc", report_interval_ms=0, **shared)
        cluster.wait_ready()
        answers = [answer(cluster.address, old, key, tenant="acme") for key in (ACME, ACME, GLOBEX)]
        assert answers[0].token_ids == reference_answer(list(PROMPT.encode()), 12, ignore_eos=True)
        assert [each.usage.cached_tokens for each in answers] == [0, 48, 0]
        steps = cluster.client.steps("decode-0")  # so the KV was pulled, not computed again
        assert sum(s.decodes for s in steps) == 33 and not any(s.chunk_tokens for s in steps)
        assert ask_for_kv(kv_port, old) is grpc.StatusCode.NOT_FOUND
        for stranger in (None, Tls(ca=first.ca), replace(new, ca=first.ca)):
            assert ask_for_kv(kv_port, stranger) is grpc.StatusCode.UNAVAILABLE

        # A new authority and a new key for workers, who must attach again with both.
        point(data, second.folder)
        wait_until(lambda: all(p.log().count("joined the") == 2 for p in (prefill, decode)))
        assert ask_for_kv(kv_port, new) is grpc.StatusCode.NOT_FOUND
        assert ask_for_kv(kv_port, replace(old, ca=second.ca)) is grpc.StatusCode.UNAVAILABLE
        assert answer(cluster.address, new, ACME).token_ids == answers[0].token_ids

        def logged(words):
            wait_until(lambda: words in cluster.scheduler.log(), words)

        cluster.scheduler.process.send_signal(signal.SIGHUP)
        logged("no tenant, limit or key has changed")
        config.write_text("")
        logged(f"keeping the old settings: {config} is empty")
        # The flag and the variable still win.
        changed = {"api_keys": KEYS["api_keys"][:1], "max_waiting_tokens": 1, "operator_key": "x"}
        config.write_text(yaml.safe_dump(changed))
        logged("0 tenants, 3 keys")
        with pytest.raises(BatonError, match="revoked"):
            answer(cluster.address, new, GLOBEX)
        assert answer(cluster.address, new, ACME).usage.output_tokens == 12
        assert cluster.serving()
        logs = "".join(part.log() for part in (cluster.scheduler, prefill, decode))
        assert not re.search("private-words|5e1f7c|PRIVATE KEY|Traceback", logs)


@pytest.mark.slow
def test_a_worker_that_can_never_join_says_why_and_exits(tmp_path):
    ours, theirs = Authority(tmp_path / "ours").issue(), Authority(tmp_path / "theirs").issue()
    with Cluster(tmp_path, worker_key=WORKER, **tls_flags(ours)) as cluster:
        for tls, key, words in [
            (ours, None, "UNAUTHENTICATED: a key is needed, as --worker-key"),
            (theirs, WORKER, "its certificate is not trusted; check --tls-ca"),
        ]:
            flags = as_flags(scheduler=cluster.address, worker_key=key, **tls_flags(tls))
            done = run_baton("decode", "--model=toy", *flags)
            assert done.returncode == 1 and words in done.stderr.splitlines()[-1]
        plain = cluster.add("decode")
        wait_until(lambda: "as a TLS port does on plain text" in plain.log())


@pytest.mark.slow
def test_up_makes_a_key_for_its_workers_and_every_command_can_connect(tmp_path, monkeypatch):
    tls = Authority(tmp_path).issue(name="baton.test")
    secure = as_flags(**tls_flags(replace(tls, server_name="baton.test")))
    config, log, key_file = tmp_path / "baton.yaml", tmp_path / "up.log", tmp_path / "operator"
    key_file.write_text(OPERATOR + "\n")
    config.write_text("api_keys: [{key_env: BATON_ACME, tenant: acme, most_urgent_priority: 3}]\n")
    monkeypatch.setenv("BATON_ACME", ACME)
    command = [*BATON, "up", "--model=toy", "--port=0", "--http-port=0", f"--config={config}"]
    command += [*secure, "--tls-require-client-cert", f"--operator-key-file={key_file}"]
    with log.open("w") as file:
        up = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=file, text=True)
    try:
        ready = re.search(r"gRPC on (\S+),", up.stdout.readline())
        assert ready, log.read_text()
        parts = psutil.Process(up.pid).children()
        (made,) = {part.environ()["BATON_WORKER_KEY"] for part in parts}
        seen = repr([part.cmdline() for part in parts]) + log.read_text()
        assert len(parts) == 3 and len(made) > 32 and not any(k in seen for k in (made, "5e1f7c"))

        tenant = [f"--scheduler={ready[1]}", *secure, f"--api-key={ACME}"]
        operator = [*tenant[:-1], f"--api-key-file={key_file}"]
        assert baton("generate", *tenant, "--max-tokens=3", "--json", "hi").json()["token_ids"]
        assert "needs a key with the role operator" in baton("status", *tenant).err
        assert len(baton("status", *operator, "--json").json()["models"][0]["workers"]) == 2
        for who in (tenant, operator):
            done = run_baton("bench", *who, "--requests=3", "--output-tokens=4")
            assert done.returncode == 0, done.stderr
        output = tmp_path / "profile.json"
        done = run_baton("profile", *operator, "--budget-s=3", f"--output={output}")
        assert done.returncode == 0 and json.loads(output.read_text()), done.stderr

        # `up` must not pin what the file may change.
        config.write_text(config.read_text() + "max_waiting_tokens: 2\n")
        wait_until(lambda: "reloaded the settings" in log.read_text())
        assert "--max-waiting-tokens" in baton("generate", *tenant, "a longer prompt").err
        assert baton("drain", *operator, "prefill-0").out == "prefill-0 is drained\n"
    finally:
        up.terminate()
        up.communicate()
