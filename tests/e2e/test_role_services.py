"""`python -m prefill_worker` and `python -m decode_worker`."""

import contextlib
import os
import subprocess
import sys

import pytest

from tests.support.cluster import Cluster, wait_until
from tests.support.commands import baton
from worker_runtime.toy import reference_answer


@contextlib.contextmanager
def service(role, *flags, **variables):
    command = [sys.executable, "-m", f"{role}_worker", "--exit-with-stdin", *flags]
    with subprocess.Popen(command, env=os.environ | variables, stdin=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def joined(cluster, count):
    models = cluster.client.cluster().models if cluster.serving() else []
    return sum(len(model.workers) for model in models) == count


def test_workers_that_refuse_lending_keep_to_their_phases_though_the_scheduler_lends(tmp_path):
    config = tmp_path / "baton.yaml"
    config.write_text("model: toy\nlending: false\nmax_sequences: 2\npolicy: fcfs\nmixed: false\n")
    with (
        Cluster(tmp_path, lend_after_ms=0) as cluster,
        service("prefill", f"--config={config}", "--name=p", BATON_SCHEDULER=cluster.address),
    ):
        wait_until(lambda: joined(cluster, 1))
        prompts = [f"{index} " * 300 for index in range(6)]
        streams = [cluster.client.generate(p, max_tokens=9, ignore_eos=True) for p in prompts]
        flags = ["--model=toy", "--no-lending", "--max-sequences=2", "--name=d"]
        with service("decode", *flags, f"--scheduler={cluster.address}") as decode:
            for stream, prompt in zip(streams, prompts, strict=True):
                assert stream.result().token_ids == reference_answer(prompt, 9, ignore_eos=True)
            assert not any(step.decodes for step in cluster.client.steps("p"))
            assert not any(step.chunk_tokens for step in cluster.client.steps("d"))
            decode.terminate()
            assert decode.wait(60) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", [["prefill"], ["decode"], ["decode", "--mixed", "--no-lending"]]
)
def test_a_worker_that_is_lent_or_mixed_serves_alone(tmp_path, arguments):
    with Cluster(tmp_path) as cluster:
        with service(*arguments, "--model=toy", f"--scheduler={cluster.address}"):
            wait_until(lambda: joined(cluster, 1))
            answer = cluster.client.generate("hello", max_tokens=9).result()
        assert answer.token_ids == reference_answer("hello", 9)


@pytest.mark.slow
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_it_has_the_commands_flags_and_errors(tmp_path, role):
    def run(*flags):
        command = [sys.executable, "-m", f"{role}_worker", *flags]
        return subprocess.run(command, capture_output=True, text=True)

    options = run("-h").stdout.partition("Options:")[2]
    assert "--no-lending" in options
    assert options.split() == baton(role, "-h").out.partition("Options:")[2].split()
    (tmp_path / "c.yaml").write_text("kv-token: 1")
    for flag in (f"--config={tmp_path}/c.yaml", "--kv-tokens=0", "--scheduler=http://x", "--nope"):
        done, expected = run(flag), baton(role, flag)
        assert (done.returncode, done.stderr) == (2, expected.err)
