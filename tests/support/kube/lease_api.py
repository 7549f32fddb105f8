"""As much of the Kubernetes API as one Lease needs, on loopback and on a thread of its own."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import yaml

LEASE = "test/baton"
TOKEN = "token-9c41"
_LEASES = "/apis/coordination.k8s.io/v1/namespaces/test/leases"
_MICRO_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}(Z|\+00:00)")


def write_kubeconfig(path, server, token, ca=None) -> Path:
    cluster = {"server": server} | ({"certificate-authority": str(ca)} if ca else {})
    config = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
    }
    Path(path).write_text(yaml.safe_dump(config))
    return Path(path)


class LeaseApi(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.kubeconfig = write_kubeconfig(Path(folder) / "kubeconfig", self.url, TOKEN)
        self.stored = None
        self.calls = 0
        self.broken = False
        self._lock = threading.RLock()
        self._version = 0
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def holder(self):
        return self.stored and self.stored["spec"]["holderIdentity"]

    def give_to(self, holder):
        self._store({"spec": {"holderIdentity": holder, "leaseDurationSeconds": 3600}})

    def answer(self, method, path, authorization, body):
        with self._lock:
            self.calls += 1
            if self.broken:
                return 500, {"message": "etcd is down"}
            if authorization != f"Bearer {TOKEN}":
                return 403, {"message": "leases is forbidden"}
            if path != (_LEASES if method == "POST" else f"{_LEASES}/baton"):
                return 404, {"message": "not found"}
            if method == "GET":
                return (200, self.stored) if self.stored else (404, {"message": "not found"})
            if not _MICRO_TIME.fullmatch(body["spec"]["renewTime"]):
                return 400, {"message": "renewTime is no MicroTime"}
            current = self.stored and self.stored["metadata"]["resourceVersion"]
            if body["metadata"].get("resourceVersion") != current:
                return 409, {"message": "the object has been modified"}
            return 200, self._store(body)

    def _store(self, body):
        with self._lock:
            self._version += 1
            metadata = {"name": "baton", "resourceVersion": str(self._version)}
            self.stored = body | {"metadata": metadata}
            return self.stored


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        status, answer = self.server.answer(
            self.command, self.path, self.headers["Authorization"], body
        )
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass
