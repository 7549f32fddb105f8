"""The real Codex, with the settings in docs/agents.md, against a toy cluster."""

import json
import select
import socket
import subprocess

import pytest

from tests.support.agent_docs import ROOT, example, served, turns_of
from tests.support.cluster import Cluster, wait_until

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("codex")]

CODEX = ROOT / "build/tools/coding_agents/bin/codex"
CONTEXT_TOKENS = 2**17
OFFLINE = (
    "check_for_update_on_startup=false",
    "analytics.enabled=false",
    "feedback.enabled=false",
    'otel.exporter="none"',
    'otel.metrics_exporter="none"',
    "features.plugins=false",
    "features.apps=false",
)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    assert CODEX.exists(), "run `make tools`"
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add_pair(toy_step_ms=0, toy_context_tokens=CONTEXT_TOKENS, reasoning_format="think")
        cluster.url = cluster.add_gateway().url
        cluster.wait_ready()
        yield cluster


@pytest.fixture
def codex(cluster, tmp_path):
    """Gives the events of `codex exec`. A call to any other host would wait at a mute proxy."""
    home, work = tmp_path / "home", tmp_path / "work"
    work.mkdir()
    (home / ".codex").mkdir(parents=True)
    (home / ".codex/config.toml").write_text(example("Codex", "toml", cluster.url))
    # A token of the toy model is a byte, so the example's window would be full at once.
    settings = (*OFFLINE, f"model_context_window={CONTEXT_TOKENS}")

    def run(prompt):
        done = subprocess.run(
            [CODEX, "exec", "--json", "--skip-git-repo-check", *(f"-c{s}" for s in settings), "-"],
            input=prompt,
            env=env,
            cwd=work,
            capture_output=True,
            text=True,
            timeout=150,
        )
        assert done.stdout, done.stderr[-4000:]
        return [json.loads(line) for line in done.stdout.splitlines()]

    with socket.create_server(("127.0.0.1", 0)) as proxy:
        proxy_url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = {"HOME": str(home), "PATH": "/usr/bin:/bin", "BATON_API_KEY": "made-up"}
        env |= {"HTTP_PROXY": proxy_url, "HTTPS_PROXY": proxy_url, "NO_PROXY": "127.0.0.1"}
        yield run
        assert not select.select([proxy], [], [], 0)[0], proxy.accept()[0].recv(200)


def test_codex_calls_a_tool_in_a_namespace_and_runs_a_command(cluster, codex):
    command = json.dumps({"cmd": "echo $((6 * 7))-from-the-shell", "login": False})
    events = codex(f"@think Both. @call goals__get_goal {{}} @also exec_command {command}")
    items = {e["item"]["type"]: e["item"] for e in events if e["type"] == "item.completed"}
    assert items["command_execution"]["aggregated_output"] == "42-from-the-shell\n"
    assert items["reasoning"]["text"] == "Both."
    answer = items["agent_message"]["text"]
    assert '{"goal":null' in answer and "42-from-the-shell" in answer
    assert events[-1]["type"] == "turn.completed"
    assert events[-1]["usage"]["cached_input_tokens"] > 0
    wait_until(lambda: served(cluster, "editors", -10) == 2, "both of its requests", 20)
    assert turns_of(cluster, events[0]["thread_id"]) == 2


def test_codex_knows_when_its_context_is_full(codex):
    events = codex("word " * (CONTEXT_TOKENS // 5))
    assert events[-1]["type"] == "turn.failed"
    assert "ran out of room" in events[-1]["error"]["message"]
