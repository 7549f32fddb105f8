"""Interrupts the tiny checkpoint's answers at a known place, on any kind of worker.

    ask = through_gateway(gateway.url, MODEL)        # or through_client(cluster.client)
    cut = interrupt(cluster, engine, ask, CALLS, slots=2, disturb=preempt(cluster, engine, ask))

`engine` is whatever computes the tokens. It needs `freeze()` and `thaw()`, as a `Part` has.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import openai
from tokenizers import Tokenizer

from baton.v1.scheduler_pb2 import RequestState
from tests.support.cluster import wait_until
from tests.support.examples import TOOLS, tool
from tests.support.tool_caller import script
from tests.support.tool_caller.chats import Parsed

LOW, URGENT = 10, 0
_ATTEMPTS = 5  # on a loaded machine an answer can get past the place before it is stopped


def checkpoint():
    return tool(TOOLS / "tool_caller")


class Task(NamedTuple):
    tools: list | None = None
    schema: dict | None = None
    version: int = 1  # 2 where a grammar makes it so

    def expected(self, city):
        if self.tools:
            calls = tuple(script.calls(city, self.version))
            return Parsed(script.TEXT, script.reasoning(city), calls)
        return Parsed(json.dumps(script.plan(city, self.version)), script.reasoning(city))

    @property
    def inside(self):
        """The lengths, in tokens, at which the answer ends inside the plan's long string."""
        text = script.written(script.CITIES[0], bool(self.tools))
        tokenizer = Tokenizer.from_file(str(checkpoint() / "tokenizer.json"))
        start, end = (text.partition(word)[0] for word in (" early", " spring"))
        return range(len(tokenizer.encode(start).ids), len(tokenizer.encode(end).ids))


CALLS = Task(script.TOOLS)
STRICT_CALLS = Task(script.STRICT_TOOLS, version=2)
JSON_VALUE = Task(schema=script.SCHEMA, version=2)


def through_gateway(url, model):
    """Returns `ask(task, city, priority)`, which streams an answer to its end."""
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=120)

    def ask(task, city, priority=LOW):
        form = {"type": "json_schema", "json_schema": {"name": "plan", "schema": task.schema}}
        chunks = client.chat.completions.create(
            model=model,
            messages=[{"role": "user", "content": script.question(city)}],
            temperature=0,
            max_tokens=400,
            stream=True,
            extra_body={"priority": priority},
            **({"tools": task.tools} if task.tools else {"response_format": form}),
        )
        return _joined([chunk.choices[0].delta for chunk in chunks if chunk.choices])

    return ask


def _joined(deltas):
    calls = {}
    for call in (call for delta in deltas for call in delta.tool_calls or ()):
        name, arguments = calls.get(call.index, (call.function.name, ""))
        calls[call.index] = (name, arguments + (call.function.arguments or ""))
    thoughts = (
        d.model_extra.get("reasoning") or d.model_extra.get("reasoning_content") for d in deltas
    )
    return Parsed(
        "".join(delta.content or "" for delta in deltas),
        "".join(filter(None, thoughts)),
        tuple((name, json.loads(arguments)) for name, arguments in calls.values()),
    )


def through_client(client):
    def ask(task, city, priority=LOW):
        stream = client.generate(
            messages=[{"role": "user", "content": script.question(city)}],
            temperature=0,
            max_tokens=400,
            priority=priority,
            tools=task.tools or [],
            json_schema=task.schema,
        )
        pieces = list(iter(stream.read, None))
        calls = [call for piece in pieces for call in piece.tool_calls]
        return Parsed(
            "".join(piece.text for piece in pieces),
            "".join(piece.reasoning for piece in pieces),
            tuple((call.name, json.loads(call.arguments)) for call in calls),
        )

    return ask


class Cut(NamedTuple):
    output_tokens: list[int]  # of the answers that were interrupted, when they were
    steps_waited: int = 0  # by the urgent request, for its first token


def interrupt(cluster, engine, ask, task, slots, disturb) -> Cut:
    """Fills the slots, and disturbs the answers once they are all inside the long string.

    `disturb(requests)` is called with the engine frozen, and returns a Cut, or None if it was late.
    Fails unless each answer equals its undisturbed one, and unless a cut falls inside the string.
    """
    cities, inside = script.CITIES[:slots], task.inside
    with ThreadPoolExecutor(slots) as pool:
        undisturbed = [*pool.map(partial(ask, task), cities)]
    assert [*map(_stripped, undisturbed)] == [*map(task.expected, cities)], undisturbed
    for _ in range(_ATTEMPTS):
        cluster.wait_idle()
        with ThreadPoolExecutor(slots) as pool:
            with _frozen(engine):  # so that they start together
                answers = [pool.submit(ask, task, city) for city in cities]
                wait_until(lambda: len(cluster.requests()) == slots, "the requests to arrive")
            wait_until(
                lambda: all(r.output_tokens >= inside[0] for r in cluster.requests().values())
            )
            with _frozen(engine):
                requests = _settled(cluster)
                early = [r for r in requests.values() if r.output_tokens in inside[:-40]]
                cut = disturb(requests) if len(early) == slots else None
            disturbed = [answer.result() for answer in answers]
        assert disturbed == undisturbed, disturbed
        if cut and cut.output_tokens and all(count in inside for count in cut.output_tokens):
            return cut
    raise AssertionError(f"in {_ATTEMPTS} attempts no cut fell inside the value")


def preempt(cluster, engine, ask):
    """A `disturb` that sends an urgent request. It needs at least two slots to count steps."""

    def started(answer):
        requests = cluster.requests()
        return (_urgent(requests).output_tokens or answer.done()) and [requests]

    def disturb(before):
        city = script.CITIES[-1]
        with ThreadPoolExecutor(1) as pool:
            answer = pool.submit(ask, CALLS, city, URGENT)
            try:
                wait_until(lambda: _urgent(cluster.requests()).prompt_tokens, "the urgent request")
            finally:
                engine.thaw()
            after = wait_until(lambda: started(answer), "its first token")[0]
            assert _stripped(answer.result()) == CALLS.expected(city)
        if len(after) != len(before) + 1:
            return None
        # Whoever was not preempted wrote a token in each step, as the urgent request has since.
        steps = max(after[name].output_tokens - was.output_tokens for name, was in before.items())
        victims = [request.output_tokens for request in after.values() if request.preemptions]
        return Cut(victims, steps - _urgent(after).output_tokens + 1)

    return disturb


def kill(part):
    """A `disturb` that sends a part SIGKILL, and starts it again."""

    def disturb(requests):
        part.restart()
        return Cut([request.output_tokens for request in requests.values()])

    return disturb


def _urgent(requests):
    return next((each for each in requests.values() if each.priority == URGENT), RequestState())


def _settled(cluster):
    """The requests, once what a frozen engine had sent has arrived."""
    seen = []

    def same_for_a_while():
        seen.append(cluster.requests())
        return seen[-5:] == [seen[-1]] * 5

    wait_until(same_for_a_while)
    return seen[-1]


def _stripped(parsed):
    """A server's own parser may leave white space beside the markers."""
    return parsed._replace(text=parsed.text.strip(), reasoning=parsed.reasoning.strip())


@contextmanager
def _frozen(engine):
    engine.freeze()
    try:
        yield
    finally:
        engine.thaw()
