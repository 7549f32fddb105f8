"""Claude Code, with the settings in docs/agents.md, against `baton gateway` and a toy cluster."""

import json
import shlex
import subprocess

import pytest

from tests.support.agent_docs import ROOT, example, served, turns_of
from tests.support.cluster import Cluster, wait_until

pytestmark = pytest.mark.integration

CLAUDE = ROOT / "build/tools/coding_agents/bin/claude"
CONTEXT_TOKENS = 131_072  # a byte is a token
OFFLINE = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_AUTOUPDATER": "1",
    "DISABLE_ERROR_REPORTING": "1",
    "DISABLE_TELEMETRY": "1",
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    assert CLAUDE.exists(), "run `make tools`"
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add_pair(toy_context_tokens=CONTEXT_TOKENS, toy_step_ms=0)
        cluster.add_gateway()
        cluster.wait_ready()
        yield cluster


@pytest.fixture
def claude(cluster, tmp_path):
    """Runs one prompt in a scratch folder, and gives the messages that Claude Code prints."""
    (tmp_path / "home").mkdir()
    words = shlex.split(example("Claude Code", "sh", cluster.gateways[0].url), comments=True)
    env = dict(word.split("=", 1) for word in words if "=" in word) | OFFLINE
    assert env["ANTHROPIC_BASE_URL"] == cluster.gateways[0].url
    env |= {
        "HOME": str(tmp_path / "home"),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT_TOKENS),
        "CLAUDE_CODE_MAX_RETRIES": "0",
    }

    def run(prompt):
        done = subprocess.run(
            [CLAUDE, "--print", "--output-format=stream-json", "--verbose"],
            input=prompt,
            env=env,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=150,
        )
        assert done.stdout, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    return run


def test_it_reads_a_file_and_answers_from_a_cached_prompt(claude, cluster, tmp_path):
    note = tmp_path / "note.txt"
    note.write_text("The heron stands still.")
    *steps, end = claude(f"@call Read {json.dumps({'file_path': str(note)})}")
    assert not end["is_error"], end["result"]
    blocks = [block for step in steps if "message" in step for block in step["message"]["content"]]
    call, result, answer = blocks
    assert (call["name"], call["input"]) == ("Read", {"file_path": str(note)})
    assert result["tool_use_id"] == call["id"]
    assert answer["text"].startswith("The result is: ") and "heron stands still" in end["result"]
    # Of two prompts that are nearly the same, the second is read from the cache.
    assert end["usage"]["cache_read_input_tokens"] > 0.9 * end["usage"]["input_tokens"] > 0
    wait_until(lambda: served(cluster, "editors", -10) == 2, "both of its requests", 20)
    assert turns_of(cluster, end["session_id"]) == 2


def test_it_recognises_a_prompt_that_is_too_long(claude):
    end = claude("word " * (CONTEXT_TOKENS // 5))[-1]
    assert (end["is_error"], end["terminal_reason"]) == (True, "prompt_too_long"), end["result"]
