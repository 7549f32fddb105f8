"""Downloads from a mock of the Hugging Face Hub, or of a mirror."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from worker_runtime.models.checkpoint.files import Checkpoint

MODEL, COMMIT, UNSERVED_COMMIT = "acme/tiny", "a" * 40, "b" * 40


def replies(files, announced):
    tree = [
        {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        for name, data in files.items()
    ]
    api = {"revision/main": {"id": MODEL, "sha": announced}, f"tree/{COMMIT}": tree}
    return {f"/api/models/{MODEL}/{path}": json.dumps(api[path]).encode() for path in api} | {
        f"/{MODEL}/resolve/{revision}/{name}": data
        for revision in ("main", COMMIT)
        for name, data in files.items()
    }


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The body at each path."""
    bodies = {}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = bodies.get(urlsplit(self.path).path, b"")
            self.send_response(200 if body else 404)
            if not body:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        yield bodies
        server.shutdown()


@pytest.mark.parametrize("announced", [COMMIT, UNSERVED_COMMIT])
def test_files_come_from_the_commit_that_is_served(hub, announced):
    files = {"config.json": b'{"a": 1}', "tokenizer.json": b"words", "model.safetensors": b"w"}
    hub.update(replies(files, announced))
    checkpoint = Checkpoint(MODEL, print)
    assert (checkpoint.config(), checkpoint.text("tokenizer.json")) == ({"a": 1}, "words")
    assert not checkpoint.path("model.safetensors").exists()
    assert [path.read_bytes() for path in checkpoint.weight_files()] == [b"w"]


def test_a_repository_may_hold_a_tokenizer_alone(hub):
    hub.update(replies({"tokenizer.json": b"words"}, COMMIT))
    assert Checkpoint(MODEL, print).text("tokenizer.json") == "words"
