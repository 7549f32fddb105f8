"""The examples in Go, Node and C++, and grpcurl, against a real cluster."""

import contextlib
import functools
import json
import os
import subprocess

import pytest

from tests.support.cluster import Cluster, run_baton, wait_until
from tests.support.examples import TOOLS, build, tool
from worker_runtime.toy import reference_answer

pytestmark = [
    pytest.mark.integration,
    pytest.mark.xdist_group("languages"),
    pytest.mark.timeout(600),
]

TOKENS = 200
# The toy model ends an answer at random, and these tests need a long one.
PROMPT = next(
    prompt
    for prompt in (f"Grüße {n}" for n in range(100))
    if len(reference_answer(prompt, max_tokens=TOKENS + 1)) > TOKENS
)
ANSWER = reference_answer(PROMPT, max_tokens=TOKENS)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return functools.cache(lambda language: build(language, tmp_path_factory.mktemp(language)))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add_pair(toy_step_ms=15)  # so that a long answer can be cut off
        cluster.wait_ready()
        yield cluster


@contextlib.contextmanager
def running(cluster, *command):
    env = os.environ | {"BATON_SCHEDULER": cluster.address}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(list(map(str, command)), env=env, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def frozen(cluster):
    for worker in cluster.workers.values():
        worker.freeze()
    try:
        yield
    finally:
        for worker in cluster.workers.values():
            worker.thaw()


def client(built, language):
    here = built(language)
    return ("node", here / "client.js") if language == "node" else (here / "build/client",)


def text_of(token_ids):
    return bytes(token_ids).decode(errors="replace")


@pytest.mark.parametrize("language", ["node", "go", "cpp"])
def test_a_client_streams_an_answer_at_its_priority(built, cluster, language):
    command = client(built, language)
    with contextlib.ExitStack() as stack:
        with frozen(cluster):
            process = stack.enter_context(running(cluster, *command, -7, 24, PROMPT))
            (request,) = wait_until(cluster.requests, "the request").values()
        out, err = process.communicate(timeout=120)
    assert (request.priority, process.returncode) == (-7, 0)
    assert out.decode() == text_of(ANSWER[:24]) + "\n"
    assert err == b"24 tokens, preempted 0 times\n"


@pytest.mark.parametrize("language", ["node", "go", "cpp"])
def test_a_client_shows_a_refusal(built, cluster, language):
    with running(cluster, *client(built, language), 0, 0, PROMPT) as process:
        out, err = process.communicate(timeout=120)
    assert (process.returncode, out) == (1, b"")
    assert b"max_tokens" in err


@pytest.mark.parametrize("language", ["node", "go"])
def test_a_client_resumes_on_a_new_scheduler(built, cluster, language):
    with running(cluster, *client(built, language), 0, TOKENS, PROMPT) as process:
        first = process.stdout.read(1)
        cluster.replace_scheduler()
        out, err = process.communicate(timeout=120)
    cluster.wait_ready()
    assert (first + out).decode() == text_of(ANSWER) + "\n"
    assert err.startswith(b"resuming after ")
    assert f"\n{TOKENS} tokens".encode() in err


def grpcurl(*arguments):
    command = [tool(TOOLS / "grpcurl/bin/grpcurl"), "-plaintext", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_grpcurl_lists_the_service_and_generates(cluster):
    assert "baton.v1.SchedulerService" in grpcurl(cluster.address, "list").split()
    request = json.dumps({"prompt": PROMPT, "priority": 3, "sampling": {"max_tokens": 16}})
    out = grpcurl("-d", request, cluster.address, "baton.v1.SchedulerService/Generate")
    responses = json.loads("[" + out.replace("\n}\n{", "},{") + "]")
    assert [token for r in responses for token in r.get("token_ids", [])] == list(ANSWER[:16])
    assert responses[-1]["finish_reason"] == "FINISH_REASON_LENGTH"


def test_the_node_worker_conforms(built):
    done = run_baton("conformance", "--json", "--", "node", built("node") / "worker.js")
    assert done.returncode == 0, done.stdout + done.stderr
    passed = {r["rule"] for r in json.loads(done.stdout)["results"] if r["outcome"] == "passed"}
    assert passed >= {"tokenizer", "chunks", "pause", "new-epoch", "leaving", "drain"}


def test_the_node_worker_serves_requests_and_drains(built, cluster):
    def joined():
        return any(m.name == "syllables" and m.ready for m in cluster.client.cluster().models)

    def ask(prompt):
        return cluster.client.generate(prompt, model="syllables", max_tokens=100, temperature=0)

    with running(cluster, "node", built("node") / "worker.js") as worker:
        wait_until(joined, "the worker to join")
        prompts = ["short", "long enough for three chunks " * 40, "short"]
        short, long, again = [stream.result() for stream in list(map(ask, prompts))]
        worker.terminate()
        assert worker.wait(60) == 0
    assert short.text == again.text != long.text
    assert len(long.text) == 100
    assert set(long.text) <= set("aeiou bdklmnt")
