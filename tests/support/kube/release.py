"""Stands in for a kubelet: runs the pods of an installed chart as processes on loopback.

The Service's name becomes the list of its pods' addresses, and a pod's service account a kubeconfig
with that account's token.
"""

import base64
import contextlib
import socket
import urllib.request
from pathlib import Path

from tests.support.cluster import HOST, wait_until
from tests.support.kube.containers import Container

LEASE = "/apis/coordination.k8s.io/v1/namespaces/{}/leases/baton-scheduler"


class Pod(Container):
    def __init__(self, name, spec):
        super().__init__(name)
        self.spec = spec
        (self.container,) = spec["containers"]

    def passes_probe(self, kind, trust=None) -> bool:
        probe = self.container[f"{kind}Probe"]
        if "exec" in probe:
            return self.passes(probe["exec"]["command"])
        get = probe["httpGet"]
        (port,) = (p["containerPort"] for p in self.container["ports"] if p["name"] == get["port"])
        url = f"{get['scheme'].lower()}://{self.address(port)}{get['path']}"
        with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=30, context=trust):
            return True
        return False

    def listens(self, port=50051) -> bool:
        self.check_alive()
        with socket.socket() as probe:
            return probe.connect_ex((HOST, int(self.ports[str(port)]))) == 0


class Release:
    def __init__(self, plane, namespace, folder):
        self._plane, self._namespace, self._folder = plane, namespace, Path(folder)
        self._maps = plane.objects(namespace, "configmaps")
        self._secrets = plane.objects(namespace, "secrets")
        self.pods = [
            Pod(f"{name}-{index}", deployment["spec"]["template"]["spec"])
            for name, deployment in plane.objects(namespace, "deployments", "apps/v1").items()
            for index in range(deployment["spec"]["replicas"])
        ]
        self.schedulers = self.pods_of("scheduler")
        self.address = ",".join(pod.address(50051) for pod in self.schedulers)

    def __enter__(self):
        for pod in self.pods:
            self._start(pod)
        return self

    def __exit__(self, *_):
        for pod in self.pods:
            pod.close()

    def pods_of(self, part) -> list[Pod]:
        return [pod for pod in self.pods if pod.container["name"] == part]

    def key(self, name) -> str:
        return self._read("baton-keys")[name]

    def lease(self, **spec) -> dict:
        """Its spec, after any changes."""
        change = ({"spec": spec}, "PATCH") if spec else ()
        return self._plane.call(LEASE.format(self._namespace), *change)["spec"]

    def roles(self) -> tuple[Pod, Pod]:
        """The leader and the standby, once there is one of each."""

        def settled():
            standby, leader = sorted(self.schedulers, key=Pod.listens)
            waits = standby.listens(8000) and not standby.listens()
            return waits and leader.listens() and (leader, standby)

        return wait_until(settled, "a leader and a standby", timeout_s=150)

    def _read(self, secret):
        data = self._secrets[secret]["data"]
        return {name: base64.b64decode(value).decode() for name, value in data.items()}

    def _start(self, pod):
        pod.swaps["baton-scheduler:50051"] = self.address
        if pod.spec["automountServiceAccountToken"]:
            kubeconfig = self._plane.kubeconfig_of(self._namespace, pod.spec["serviceAccountName"])
            pod.swaps["--in-cluster"] = f"--kubeconfig={kubeconfig}"
        self._mount(pod)
        env = {entry["name"]: self._value(pod, entry) for entry in pod.container["env"]}
        pod.swaps |= {f"$({name})": value for name, value in env.items()}
        pod.start(pod.container["args"], env, self._folder)

    def _value(self, pod, entry):
        match entry:
            case {"valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}:
                return self._read(secret)[key]
            case {"valueFrom": {"fieldRef": {"fieldPath": field}}}:
                return {"metadata.name": pod.name, "status.podIP": HOST}[field]
        return entry["value"]

    def _mount(self, pod):
        root = self._folder / pod.name
        pod.swaps["/etc/baton"] = f"{root}/etc/baton"
        volumes = {volume["name"]: volume for volume in pod.spec["volumes"]}
        for mount in pod.container["volumeMounts"]:
            folder = root / mount["mountPath"].lstrip("/")
            folder.mkdir(parents=True)
            for name, text in self._files(pod, volumes[mount["name"]]).items():
                (folder / name).write_text(text)

    def _files(self, pod, volume):
        match volume:
            case {"configMap": {"name": name}}:
                return {file: pod.swap(text) for file, text in self._maps[name]["data"].items()}
            case {"secret": {"secretName": name, "items": items}}:
                return {item["path"]: self._read(name)[item["key"]] for item in items}
            case {"secret": {"secretName": name}}:
                return self._read(name)
        return {}
