"""Baton before a real vLLM that serves the tiny checkpoint, and ways to disturb its answers."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai

from tests.support.cluster import Cluster, Part, as_flags, wait_until
from tests.support.rigs.vllm_server import VllmServer
from tests.support.tool_caller import script
from tests.support.tool_caller.interruptions import CALLS, URGENT, Cut, checkpoint

MODEL, SLOTS = "tool-caller", 2
PARSERS = {
    "enable_auto_tool_choice": True,
    "tool_call_parser": "hermes",
    "reasoning_parser": "qwen3",
}
# With the port 0, vLLM binds one of its own choice on VLLM_HOST_IP, which is loopback.
KV_EVENTS = json.dumps(
    {"enable_kv_cache_events": True, "endpoint": "tcp://*:0", "replay_endpoint": "tcp://*:0"}
)
# How the scheduler comes to know a server's cache, and the flags of `baton engine` for that.
CACHE_WAYS = {"events": {}, "guess": {"kv_events": "none"}, "passthrough": {"tokenizer": "none"}}
# Two are in the engine's hands when the request arrives, and closing a stream takes one more.
FEW_STEPS = 5
# A step of the tiny model is over before a busy machine has run the other processes once.
_COUNTED_STEP_S = 0.3


def start_vllm(folder, env=None, **flags) -> VllmServer:
    flags |= {"served_model_name": MODEL, "max_num_seqs": SLOTS}
    return VllmServer(folder, checkpoint(), env, enable_prompt_tokens_details=True, **flags)


def nixl(role: str) -> str:
    return json.dumps({"kv_connector": "NixlConnector", "kv_role": role})


def add_engine(cluster, folder, server, name="vllm", **flags) -> Part:
    """Starts `baton engine`. A frozen server is not taken for a dead one."""
    flags = {"health_timeout_s": 120, "report_interval_ms": 0} | flags
    flags |= {"url": server.url, "scheduler": cluster.address, "name": name}
    cluster.workers[name] = Part(name, ["engine", *as_flags(exit_with_stdin=True, **flags)], folder)
    return cluster.workers[name]


@contextmanager
def behind_baton(folder, servers, way, **flags):
    """A cluster with a gateway, which knows the servers' caches in one of the CACHE_WAYS."""
    folder.mkdir(exist_ok=True)
    with Cluster(folder) as cluster:
        for number, server in enumerate(servers):
            add_engine(cluster, folder, server, f"vllm-{number}", **flags, **CACHE_WAYS[way])
        cluster.add_gateway()
        cluster.wait_ready()
        if way == "events":
            wait_until(lambda: all(follows_events(each) for each in cluster.workers.values()))
        yield cluster


def follows_events(adapter: Part) -> bool:
    return "following the KV events" in adapter.log()


def openai_client(url) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=120)


def chat(city="Paris", **fields) -> dict:
    messages = [{"role": "user", "content": script.question(city)}]
    return {"model": MODEL, "messages": messages, "temperature": 0, "max_tokens": 400} | fields


def calls_of(message) -> list:
    return [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls]


def preempt(cluster, server, ask):
    """A `disturb` that sends an urgent request, and counts the engine's own steps."""

    def disturb(requests):
        earlier, city = server.steps(), script.CITIES[-1]
        known = {request_id for step in earlier for request_id in step}

        def since():
            steps = server.steps()[len(earlier) :]
            return steps if any(step.keys() - known for step in steps) else None

        with ThreadPoolExecutor(1) as pool:
            with _slow(server):
                urgent = pool.submit(ask, CALLS, city, URGENT)
                try:
                    wait_until(lambda: len(cluster.requests()) > len(requests), "it to arrive")
                finally:
                    server.thaw()
                steps = wait_until(since, "the urgent request to start")
                victims = [r.output_tokens for r in cluster.requests().values() if r.preemptions]
            assert urgent.result().calls == CALLS.expected(city).calls
        return Cut(victims, next(n for n, step in enumerate(steps) if step.keys() - known))

    return disturb


@contextmanager
def slowed_after(server, steps, start):
    """Calls `start`, and yields its result once the engine has taken so many steps more."""
    first = len(server.steps())
    with _slow(server):
        server.set_step_s(0.02)
        started = start()
        wait_until(lambda: len(server.steps()) >= first + steps, "the answers to be under way")
        server.set_step_s(_COUNTED_STEP_S)
        yield started


@contextmanager
def _slow(server):
    server.set_step_s(_COUNTED_STEP_S)
    try:
        yield
    finally:
        server.set_step_s(0)
