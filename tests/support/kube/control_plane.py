"""A real kube-apiserver and its etcd, on loopback. No controller or kubelet acts on what it holds.

scripts/tools/kubernetes.sh installs them. helm is only ever given this server's kubeconfig.
"""

import contextlib
import json
import os
import secrets
import ssl
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

from baton_cli.local.machine import reserve_port
from tests.support.cluster import HOST, as_flags, wait_until
from tests.support.kube.lease_api import write_kubeconfig
from tests.support.rigs.secured import Authority

ROOT = Path(__file__).resolve().parents[3]
CHART = ROOT / "deploy/helm/baton"


def tool(name) -> Path:
    path = ROOT / "build/tools/kubernetes/bin" / name
    assert path.exists(), f"{name} is missing; run `make tools`"
    return path


class ControlPlane:
    def __init__(self, folder):
        self.folder = Path(folder)
        self._authority = Authority(self.folder / "pki")
        self._trust = ssl.create_default_context(cafile=self._authority.ca)
        self._token = secrets.token_hex(16)
        self._port = reserve_port(HOST, 0)
        self.url = f"https://{HOST}:{self._port}"
        self._kubeconfig = self._write_kubeconfig("admin", self._token)
        self._processes = []

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.callback(self.__exit__)
            self.server = self._start_server(self._start_etcd())
            wait_until(self._is_ready, "kube-apiserver", timeout_s=150)
            stack.pop_all()
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.wait()

    def call(self, path, body=None, method=None):
        """As the administrator. An error's message is the server's."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        try:
            with urllib.request.urlopen(request, timeout=60, context=self._trust) as response:
                return json.load(response) if "json" in response.headers["Content-Type"] else True
        except urllib.error.HTTPError as error:
            raise OSError(f"{path}: {error.read().decode()}") from None

    def helm(self, *arguments, values=None) -> subprocess.CompletedProcess:
        homes = {f"HELM_{kind}_HOME": str(self.folder) for kind in ("CACHE", "CONFIG", "DATA")}
        return subprocess.run(
            [tool("helm"), *arguments, f"--kubeconfig={self._kubeconfig}", "--values=-"],
            env={"PATH": os.defpath, "HOME": str(self.folder), **homes},
            input=json.dumps(values or {}),
            capture_output=True,
            text=True,
        )

    def add_namespace(self, name):
        """One that takes only pods of the Restricted security standard."""
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.call("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        self.call(f"/api/v1/namespaces/{name}/serviceaccounts", {"metadata": {"name": "default"}})

    def install(self, namespace, values):
        """Installs or upgrades the chart, as the release `baton`."""
        done = self.helm("upgrade", "--install", "baton", CHART, "-n", namespace, values=values)
        assert done.returncode == 0 and not done.stderr, done.stderr

    def objects(self, namespace, kind, group=None) -> dict:
        prefix = f"/apis/{group}" if group else "/api/v1"
        items = self.call(f"{prefix}/namespaces/{namespace}/{kind}")["items"]
        return {item["metadata"]["name"]: item for item in items}

    def kubeconfig_of(self, namespace, account) -> Path:
        """With the kind of token that a pod of this service account gets."""
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        token = self.call(path, {"spec": {}})["status"]["token"]
        return self._write_kubeconfig(f"{namespace}-{account}", token)

    def _write_kubeconfig(self, name, token):
        path = self.folder / f"{name}.kubeconfig"
        path.touch(0o600)
        return write_kubeconfig(path, self.url, token, self._authority.ca)

    def _start_etcd(self):
        clients, peers = (f"http://{HOST}:{reserve_port(HOST, 0)}" for _ in range(2))
        self._start(
            "etcd",
            data_dir=self.folder / "etcd",
            listen_client_urls=clients,
            advertise_client_urls=clients,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
            unsafe_no_fsync=True,
        )
        return clients

    def _start_server(self, etcd_url):
        tls, tokens = self._authority.issue(), self.folder / "tokens.csv"
        tokens.write_text(f"{self._token},admin,admin,system:masters\n")
        return self._start(
            "kube-apiserver",
            etcd_servers=etcd_url,
            bind_address=HOST,
            advertise_address=HOST,
            endpoint_reconciler_type="none",  # or it refuses to advertise loopback
            secure_port=self._port,
            tls_cert_file=tls.cert,
            tls_private_key_file=tls.key,
            token_auth_file=tokens,
            authorization_mode="RBAC",
            service_account_issuer=self.url,
            service_account_key_file=tls.key,
            service_account_signing_key_file=tls.key,
            service_cluster_ip_range="10.96.0.0/16",
            watch_cache="false",
        )

    def _start(self, name, **flags):
        with (self.folder / f"{name}.log").open("wb") as log:
            command = [tool(name), *as_flags(**flags)]
            self._processes.append(subprocess.Popen(command, env={}, stdout=log, stderr=log))
        return self._processes[-1]

    def _is_ready(self):
        for process in self._processes:
            log = self.folder / f"{process.args[0].name}.log"
            assert process.poll() is None, log.read_text()[-4000:]

        with contextlib.suppress(subprocess.TimeoutExpired):
            self.server.wait(0.3)  # asking more often would cost more than starting it
        with contextlib.suppress(OSError):
            return self.call("/readyz")
