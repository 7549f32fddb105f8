"""`baton conformance` on real processes, and the example engine in a real cluster."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.cluster import BATON, Cluster, wait_until
from tests.support.commands import baton

ENGINE = Path(__file__).parents[4] / "examples/engine.py"


def passed(done):
    results = json.loads(done.out)["results"]
    assert [(r["rule"], r["message"]) for r in results if r["outcome"] == "failed"] == []
    assert done.status == 0
    return {result["rule"] for result in results if result["outcome"] == "passed"}


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_our_workers_conform(role):
    worker = (*BATON, role, "--model=toy", "--toy-step-ms=0", "--kv-tokens=4096")
    done = baton("conformance", "--json", "--patience-s=60", "--", *worker)
    assert passed(done) >= {"chunks", "swap", "prefix-sharing", "kv-secret", "pull", "leaving"}
    assert passed(done) >= {"answer-cache", "demote", "host-load", "share-evicted", "copy-to-host"}


def test_the_example_engine_conforms_in_under_100_lines():
    done = baton("conformance", "--json", "--patience-s=60", "--", sys.executable, ENGINE)
    assert passed(done) >= {"tokenizer", "chunks", "seeds", "pause", "swap", "drain"}
    assert len(ENGINE.read_text().splitlines()) < 100


def test_the_example_engine_serves_generate(tmp_path):
    with Cluster(tmp_path) as cluster:
        env = os.environ | {"BATON_SCHEDULER": cluster.address}
        with subprocess.Popen([sys.executable, ENGINE], env=env) as engine:
            try:
                wait_until(lambda: cluster.serving() and cluster.client.cluster().models)
                flags = (f"--scheduler={cluster.address}", "--max-tokens=10")
                done = baton("generate", *flags, "The baton ")
            finally:
                engine.kill()
    assert (done.status, done.out) == (0, "goes from \n")


def test_it_waits_for_a_worker_and_says_what_that_broke():
    source = ENGINE.read_text().replace('name="babbler"', 'name="\\x1b[2Jbabbler"')
    command = [*BATON, "conformance", "--port=0", "--rule=swap"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as checker:
        address = checker.stderr.readline().removeprefix("waiting for a worker at ").strip()
        env = os.environ | {"BATON_SCHEDULER": address}
        with subprocess.Popen([sys.executable, "-c", source], env=env) as engine:
            try:
                out, _ = checker.communicate(timeout=120)
            finally:
                engine.kill()
                checker.kill()
    assert checker.returncode == 1
    assert out.startswith("failed          hello: The first message is a complete Hello")
    assert "model.name must have 1 to 256 printable characters" in out
    assert "not run         swap: it builds on hello" in out
    assert out.endswith("The worker does not conform: 1 failed, 2 not run\n")
    assert "\x1b" not in out


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--rule=paws"], 2, "--rule must be one of hello, tokenizer,"),
        (["--host=0.0.0.0"], 1, "change --host, or pass --insecure"),
        (["--port=0", "--wait-s=0.01"], 1, "the worker opened no stream within 0.01 s"),
        (["--", "./no-such-worker"], 1, "cannot run './no-such-worker': No such file"),
        (["--", "sh", "-c", "exit 7"], 1, "the worker exited with status 7; it must attach to 127"),
    ],
)
def test_what_cannot_be_checked_is_an_error(arguments, status, words):
    done = baton("conformance", *arguments)
    assert (done.status, done.out) == (status, "")
    assert words in done.err


def test_sigterm_ends_the_worker_that_it_started():
    worker = ("sh", "-c", "echo $$; exec sleep 600")
    with subprocess.Popen(
        [*BATON, "conformance", "--", *worker], stderr=subprocess.PIPE
    ) as checker:
        pid = int(checker.stderr.readline())
        checker.terminate()
        assert checker.wait(60) == 143
    assert not psutil.pid_exists(pid)
