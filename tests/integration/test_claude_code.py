"""Claude Code, as it is, against `baton gateway` and a toy cluster."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support.cluster import Cluster

pytestmark = pytest.mark.integration

CLAUDE = Path(__file__).resolve().parents[2] / "build/tools/coding_agents/bin/claude"
CONTEXT_TOKENS = 131_072  # a byte is a token
OFFLINE = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_AUTOUPDATER": "1",
    "DISABLE_ERROR_REPORTING": "1",
    "DISABLE_TELEMETRY": "1",
}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    assert CLAUDE.exists(), "run `make tools`"
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add_pair(toy_context_tokens=CONTEXT_TOKENS, toy_step_ms=0)
        gateway = cluster.add_gateway()
        cluster.wait_ready()
        yield gateway.url


@pytest.fixture
def claude(url, tmp_path):
    """Runs one prompt in a scratch folder, and gives the messages that Claude Code prints."""
    (tmp_path / "home").mkdir()
    env = OFFLINE | {
        "HOME": str(tmp_path / "home"),
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "made-up",
        "ANTHROPIC_MODEL": "toy",
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": "toy",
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


def test_it_reads_a_file_and_answers_from_a_cached_prompt(claude, tmp_path):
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


def test_it_recognises_a_prompt_that_is_too_long(claude):
    end = claude("word " * (CONTEXT_TOKENS // 5))[-1]
    assert (end["is_error"], end["terminal_reason"]) == (True, "prompt_too_long"), end["result"]
