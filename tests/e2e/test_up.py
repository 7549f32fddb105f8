import contextlib
import http.client
import json
import re
import signal
import socket
import subprocess

import openai
import psutil
import pytest

from baton.client import Client
from baton_cli.local.machine import reserve_port
from tests.support.cluster import BATON, read_tokens, run_baton, wait_until
from worker_runtime.toy import reference_answer

FREE_PORTS = ("--port=0", "--http-port=0")


class Up:
    def __init__(self, folder, *flags):
        self._log_path = folder / "up.log"
        with self._log_path.open("w") as log:
            command = [*BATON, "up", "--model=toy", *FREE_PORTS, *flags]
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)

    def wait_ready(self):
        line = self.process.stdout.readline()
        match = re.fullmatch(r"Baton is ready: gRPC on (\S+), HTTP on (\S+)\n", line)
        assert match, self.log()
        self.address, self.http_address = match.groups()

    def log(self):
        return self._log_path.read_text()

    def parts(self):
        """The running children, by name."""
        parts = {}
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.Error, ValueError):
                words = child.cmdline()
                name = "scheduler" if "scheduler" in words else words[words.index("--name") + 1]
                parts[name] = child
        return parts


@pytest.fixture
def up(tmp_path):
    started = []

    def up(*flags):
        started.append(Up(tmp_path, *flags))
        return started[-1]

    yield up
    for one in started:
        one.process.kill()
        one.process.communicate()


def toy_text(prompt, max_tokens, **sampling):
    token_ids = reference_answer(prompt, max_tokens, ignore_eos=True, **sampling)
    return bytes(token for token in token_ids if token < 256).decode(errors="replace")


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_settings_reach_every_part_and_parts_that_die_come_back(up, tmp_path):
    config = tmp_path / "baton.yaml"
    config.write_text("decode: 2\nkv-tokens: 8192\npolicy: sjf\nmodels: {toy: {aliases: [t]}}")
    cluster = up(f"--config={config}", "--kv-tokens=4096", "--toy-step-ms=10")
    cluster.wait_ready()

    def is_ready():
        with contextlib.closing(http.client.HTTPConnection(cluster.http_address)) as connection:
            connection.request("GET", "/readyz")
            return connection.getresponse().status == 200

    assert is_ready()
    sdk = openai.OpenAI(base_url=f"http://{cluster.http_address}/v1", api_key="-", max_retries=0)
    with Client(cluster.address) as client, sdk:

        def workers():
            return {w.name: w for model in client.cluster().models for w in model.workers}

        assert client.cluster().models[0].policy == "sjf"
        assert {name: w.kv_blocks for name, w in workers().items()} == dict.fromkeys(
            ["decode-0", "decode-1", "prefill-0"], 4096 // 16
        )

        client.drain("decode-1")
        wait_until(lambda: "stays stopped" in cluster.log())
        stream = client.generate("go on", model="t", max_tokens=300, ignore_eos=True)
        chat = {"model": "t", "messages": [{"role": "user", "content": "hi"}], "seed": 1}
        events = sdk.chat.completions.create(
            **chat, max_tokens=300, stream=True, extra_body={"ignore_eos": True}
        )
        for name in ("decode-0", "scheduler"):
            read_tokens(stream, 3)
            dead = cluster.parts()[name]
            dead.kill()
            wait_until(lambda name=name, dead=dead: cluster.parts().get(name, dead) != dead)
        assert stream.result().token_ids == reference_answer("go on", 300, ignore_eos=True)
        text = "".join(event.choices[0].delta.content or "" for event in events)
        assert text == toy_text("user: hi\nassistant: ", 300, temperature=1, seed=1)
        wait_until(lambda: set(workers()) == {"decode-0", "prefill-0"})
        wait_until(is_ready)
    assert "decode-0  | restarting in 0.25 s: it was killed by SIGKILL" in cluster.log()
    assert "decode-1" not in cluster.parts()


@pytest.mark.filterwarnings("ignore:deprecated")  # as the package marks /v1/completions
def test_the_openai_package_works_unchanged(up):
    cluster = up("--prefill=0", "--toy-step-ms=0", "--log-format=json")
    cluster.wait_ready()
    url = f"http://{cluster.http_address}"
    usual = {"model": "toy", "extra_body": {"ignore_eos": True}}
    chat = usual | {"messages": [{"role": "user", "content": "hi"}], "max_completion_tokens": 40}
    with openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0) as sdk:
        assert [model.id for model in sdk.models.list()] == ["toy"]

        whole = sdk.chat.completions.create(**chat, n=2, seed=7)
        texts = [toy_text("user: hi\nassistant: ", 40, temperature=1, seed=s) for s in (7, 8)]
        assert [choice.message.content for choice in whole.choices] == texts
        assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (20, 80)

        stop = next(letter for letter in texts[0][5:] if letter.isascii())
        chat |= {"seed": 7, "stop": stop, "stream_options": {"include_usage": True}}
        with sdk.chat.completions.stream(**chat) as stream:
            streamed = stream.get_final_completion()
        assert streamed.choices[0].message.content == texts[0].partition(stop)[0]
        assert (streamed.choices[0].finish_reason, streamed.usage.prompt_tokens) == ("stop", 20)

        plain = usual | {"prompt": [[97], [98]], "temperature": 0}
        texts = [toy_text("a", 16), toy_text("b", 16)]
        assert [choice.text for choice in sdk.completions.create(**plain).choices] == texts
        choices = [chunk.choices[0] for chunk in sdk.completions.create(**plain, stream=True)]
        assert ["".join(c.text for c in choices if c.index == i) for i in (0, 1)] == texts

        with pytest.raises(openai.BadRequestError, match="suffix is not supported"):
            sdk.completions.create(**plain, suffix="}")
    parts = {json.loads(line)["part"] for line in cluster.log().splitlines()}
    assert parts == {"up", "scheduler", "decode-0"}


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
@pytest.mark.slow
def test_no_process_is_left_after_a_signal(up, name):
    cluster = up("--prefill=0")
    cluster.wait_ready()
    parts = list(cluster.parts().values())
    assert len(parts) == 2
    with Client(cluster.address) as client, client.generate("x", ignore_eos=True) as stream:
        stream.read()
        cluster.process.send_signal(signal.Signals[name])
        status = cluster.process.wait(30)
        if name == "SIGKILL":
            wait_until(lambda: all(map(is_gone, parts)), timeout_s=20)
        else:
            assert (status, all(map(is_gone, parts))) == (0, True)
    assert "Traceback" not in cluster.log()


@pytest.mark.slow
def test_a_frozen_part_is_killed_when_the_stop_comes_during_loading(up):
    cluster = up()
    wait_until(lambda: len(cluster.parts()) == 3)
    parts = cluster.parts()
    parts["decode-0"].suspend()
    cluster.process.terminate()
    assert cluster.process.wait(30) == 0
    assert all(map(is_gone, parts.values()))


@pytest.mark.parametrize(
    ("flag", "start", "cause"),
    [
        ("--record-trace=/missing/t.jsonl", "scheduler failed to start: ", "t.jsonl"),
        ("--profile=missing.json", "(prefill|decode)-0 failed to start: ", "missing.json"),
    ],
)
@pytest.mark.slow
def test_a_part_that_cannot_start_is_named_with_the_cause(up, flag, start, cause):
    cluster = up(flag)
    wait_until(lambda: len(cluster.parts()) == 3)
    parts = cluster.parts().values()
    assert cluster.process.wait(60) == 1
    assert re.match(f"baton: error: {start}.*{cause}", cluster.log().splitlines()[-1])
    assert (cluster.log().count("baton: error:"), "Traceback" in cluster.log()) == (1, False)
    assert all(map(is_gone, parts))


def test_a_port_in_use_is_refused_before_any_worker_could_join_its_owner():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = run_baton("up", "--model=toy", "--port=0", f"--http-port={port}")
    message = (
        f"cannot listen on 127.0.0.1:{port}: address already in use; change --http-port or --host"
    )
    assert (done.returncode, done.stderr) == (1, f"baton: error: {message}\n")


@pytest.mark.slow
def test_a_cluster_finds_its_own_files_again_and_another_does_not(up):
    def files_of(cluster):
        url = f"http://{cluster.http_address}/v1"
        return openai.OpenAI(base_url=url, api_key="-", max_retries=0).files

    small = ("--prefill=0", "--toy-step-ms=0")
    flags = (*small, f"--http-port={reserve_port('127.0.0.1', 0)}")
    first, other = up(*flags), up(*small)
    first.wait_ready()
    file = files_of(first).create(file=b"kept", purpose="batch")
    first.process.kill()
    first.process.wait()
    again = up(*flags)
    for cluster in (other, again):
        cluster.wait_ready()
    assert files_of(again).content(file.id).content == b"kept"
    assert files_of(other).list().data == []


@pytest.mark.slow
def test_it_serves_with_its_database_down_and_no_child_or_log_gets_the_password(up):
    address = f"127.0.0.1:{reserve_port('127.0.0.1', 0)}"
    cluster = up("--prefill=0", "--log-level=debug", f"--database=postgresql://a:hunter2@{address}")
    cluster.wait_ready()
    with openai.OpenAI(base_url=f"http://{cluster.http_address}/v1", api_key="-") as sdk:
        assert sdk.responses.create(input="hi", max_output_tokens=2).store is False
    wait_until(lambda: "cannot be used" in cluster.log())
    children = [(part.cmdline(), part.environ()) for part in cluster.parts().values()]
    assert children and "hunter2" not in cluster.log() + str(children)
