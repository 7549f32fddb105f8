"""The real libraries that agents are written with run the examples in docs/agents.md."""

import re
import subprocess
from urllib.parse import urlsplit

import pytest

from tests.support.agent_docs import ROOT, example, served
from tests.support.cluster import Cluster, wait_until

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("agent_sdks")]

PYTHON = ROOT / "build/tools/agent_sdks/bin/python"
CONTEXT_TOKENS = 4096
# Two calls at once, a third in the next turn, and then the answer.
QUESTION = '@call add {"a": 1, "b": 2} @also add {"a": 3, "b": 4} @call add {"a": 3, "b": 7}'
CALLS = ["adding 1 and 2", "adding 3 and 4", "adding 3 and 7"]
OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LANGSMITH_TRACING": "false",
}
# Ends the program before it looks up or connects to anything else.
ONLY_BATON = """
import os, sys
def only_baton(event, arguments):
    address = {{"socket.connect": arguments[1:2], "socket.getaddrinfo": [arguments[:2]]}}.get(event)
    if address and tuple(address[0]) not in [("127.0.0.1", {port}), (b"127.0.0.1", {port})]:
        print("it would have reached", address, file=sys.stderr, flush=True)
        os._exit(1)
sys.addaudithook(only_baton)
"""
TOO_LONG = """
for ask in {asks}:
    try:
        ask("word " * {words})
    except {error}:
        print("too long")
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    assert PYTHON.exists(), "run `make tools`"
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add_pair(toy_step_ms=0, toy_context_tokens=CONTEXT_TOKENS)
        cluster.url = cluster.add_gateway().url
        cluster.wait_ready()
        yield cluster


@pytest.fixture
def run(cluster, tmp_path):
    def run(*programs):
        """Runs them in one process, since these libraries take seconds to import."""
        code = "\n".join([ONLY_BATON.format(port=urlsplit(cluster.url).port), *programs])
        (tmp_path / "agent.py").write_text(code)
        done = subprocess.run(
            [PYTHON, "agent.py", QUESTION],
            env=OFFLINE | {"HOME": str(tmp_path)},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=170,
        )
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
        return done.stdout.splitlines()

    return run


def check_loops(lines, cluster, tenant, priority, loops=1):
    # Parallel calls print from threads, so two may share a line.
    assert sorted(re.findall(r"adding \d+ and \d+", " ".join(lines))) == sorted(CALLS * loops)
    assert [line for line in lines if "result" in line] == ["The result is: 10"] * loops
    wait_until(lambda: served(cluster, tenant, priority) == 3 * loops, "three turns a loop", 20)


def test_the_openai_package_completes_a_tool_loop(cluster, run):
    check_loops(run(example("The openai package", "python", cluster.url)), cluster, "search", 1)


def test_the_anthropic_package_completes_a_tool_loop(cluster, run):
    check_loops(run(example("The anthropic package", "python", cluster.url)), cluster, "billing", 2)


def test_the_agents_sdk_completes_a_tool_loop_whole_and_streamed_on_both_apis(cluster, run):
    others = """
import asyncio
from agents import OpenAIChatCompletionsModel

async def others():
    fresh = AsyncOpenAI(base_url=client.base_url, api_key="unused", default_headers=headers)
    for kind in (OpenAIResponsesModel, OpenAIChatCompletionsModel):
        result = Runner.run_streamed(agent.clone(model=kind("toy", fresh)), sys.argv[1])
        async for event in result.stream_events():
            pass
        print(result.final_output)

asyncio.run(others())
"""
    lines = run(example("OpenAI Agents SDK", "python", cluster.url), others)
    check_loops(lines, cluster, "support", 5, loops=3)


def test_langchain_completes_a_tool_loop_and_knows_a_long_prompt_on_each_api(cluster, run):
    chat = example("LangChain", "python", cluster.url)
    responses = chat.replace("ChatOpenAI(", "ChatOpenAI(use_responses_api=True,")
    messages = chat.replace("ChatOpenAI", "ChatAnthropic").replace("_openai", "_anthropic")
    too_long = TOO_LONG.format(
        asks="(model.invoke, lambda text: list(model.stream(text)))",
        words=CONTEXT_TOKENS,
        error="ContextOverflowError",
    )
    lines = run(
        "from langchain_core.exceptions import ContextOverflowError",
        *(each + too_long for each in (chat, responses, messages.replace("/v1", ""))),
    )
    check_loops(lines, cluster, "research", 10, loops=3)
    assert lines.count("too long") == 6


def test_litellm_completes_a_tool_loop_and_knows_a_long_prompt_on_each_api(cluster, run):
    asks = f"""(
    lambda text: litellm.completion(**baton, messages=[{{"role": "user", "content": text}}]),
    lambda text: litellm.responses(**baton, input=text),
    lambda text: litellm.completion(
        "anthropic/toy", [{{"role": "user", "content": text}}], api_base="{cluster.url}",
        api_key="unused", max_tokens=16,
    ),
)"""
    error = "litellm.ContextWindowExceededError"
    too_long = TOO_LONG.format(asks=asks, words=CONTEXT_TOKENS, error=error)
    lines = run(example("LiteLLM", "python", cluster.url), too_long)
    check_loops(lines, cluster, "reports", 20)
    assert lines.count("too long") == 3
