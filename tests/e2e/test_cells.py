"""Two cells behind two gateways, all as processes."""

import asyncio
import contextlib
import json
import signal
from collections import Counter
from itertools import pairwise

import aiohttp
import grpc
import pytest

from baton.client import Piece
from baton.v1 import insight_pb2
from baton.v1.insight_pb2_grpc import InsightServiceStub
from tests.support.cluster import Cluster, read_tokens, wait_until
from tests.support.steady_load import SteadyLoad

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cells")]

SLOTS, BLOCK_TOKENS = 12, 16


class Fleet:
    def __init__(self, folder, a, b):
        self.a, self.b, self.file = a, b, folder / "gateway.yaml"
        self.file.write_text(json.dumps({"cell": [a.address, b.address]}))
        self.gateways = [cell.add_gateway(scheduler=None, config=self.file) for cell in (a, b)]

    def logged(self, words):
        """Waits, after the block, until every gateway has logged the words once more."""
        counts = [gateway.log().count(words) for gateway in self.gateways]

        def wait():
            for gateway, count in zip(self.gateways, counts, strict=True):
                wait_until(lambda g=gateway, n=count: g.log().count(words) > n, words)

        stack = contextlib.ExitStack()
        stack.callback(wait)
        return stack

    def list_cells(self, *cells):
        with self.logged("the cells are now"):
            self.file.write_text(json.dumps({"cell": [cell.address for cell in cells]}))
            self.gateways[0].process.send_signal(signal.SIGHUP)  # the other sees the file change


class OverHttp:
    """What SteadyLoad needs of a client, through the gateways in turn."""

    def __init__(self, session, gateways):
        self._session, self._urls = session, [gateway.url for gateway in gateways]

    async def generate(self, prompt, **fields):
        self._urls.reverse()
        body = {"model": "toy", "prompt": prompt, "stream": True} | fields
        async with self._session.post(f"{self._urls[0]}/v1/completions", json=body) as response:
            assert response.status == 200, await response.text()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    yield Piece([], json.loads(line[6:])["choices"][0]["text"])


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("a")) as a, Cluster(tmp_path_factory.mktemp("b")) as b:
        for cell in (a, b):
            cell.add("decode", mixed=True, toy_step_ms=10, max_sequences=SLOTS)
        a.wait_ready(), b.wait_ready()
        fleet = Fleet(tmp_path_factory.mktemp("file"), a, b)
        yield fleet
        assert not any("Traceback" in gateway.log() for gateway in fleet.gateways)


@pytest.fixture
async def http(fleet):
    async with aiohttp.ClientSession() as session:
        yield OverHttp(session, fleet.gateways)


def wait_for_an_answer_midway(cell):
    wait_until(lambda: any(5 < each.output_tokens < 30 for each in cell.requests().values()))


async def test_an_urgent_request_goes_to_the_cell_where_it_can_start_at_once(fleet, http):
    endless = {"max_tokens": 8000, "ignore_eos": True}
    for equals, lessers in ((fleet.a, fleet.b), (fleet.b, fleet.a)):
        # Both are full. The one where it can preempt also has the longer queue.
        held = [equals.client.generate("x", priority=-10, **endless) for _ in range(SLOTS)]
        held += [lessers.client.generate("x", priority=10, **endless) for _ in range(SLOTS)]
        for stream in held:
            read_tokens(stream, 2)
        held += [lessers.client.generate("x", priority=10, **endless) for _ in range(20)]
        before = lessers.state().preemptions
        for _ in range(4):
            async with asyncio.timeout(30):  # in the other cell it would wait for over a minute
                assert [piece async for piece in http.generate("hi", priority=-10, max_tokens=8)]
        assert lessers.state().preemptions > before and not equals.state().waiting
        for stream in held:
            stream.cancel()
        equals.wait_idle(), lessers.wait_idle()


async def converse(http, urls, name, named):
    """Six turns, through each gateway in turn. Gives the usage of each."""
    messages, usages = [{"role": "system", "content": "The same for all. " * 20}], []
    for turn in range(6):
        messages.append({"role": "user", "content": f"Turn {turn} of {name}. " * 8})
        body = {"messages": messages, "max_tokens": 8, "request_id": f"{name}-{turn}"}
        headers = {"x-claude-code-session-id": name} if named else {}
        url = f"{urls[turn % 2]}/v1/chat/completions"
        async with http.post(url, json=body, headers=headers, raise_for_status=True) as response:
            reply = await response.json()
        messages.append(reply["choices"][0]["message"])
        usages.append(reply["usage"])
    return usages


def turns_in(cell, tenant):
    query = insight_pb2.ListSlowestRequest(count=100, tenant=tenant)
    with grpc.insecure_channel(cell.address) as channel:
        stories = InsightServiceStub(channel).ListSlowest(query).stories
    return Counter(story.summary.request_id.partition("-")[0] for story in stories)


@pytest.mark.parametrize("named", [True, False])
async def test_a_conversation_stays_in_its_cell_whichever_gateway_it_asks(fleet, named):
    urls, tenant = [gateway.url for gateway in fleet.gateways], f"named-{named}"
    names = [f"talk{number}" for number in range(16)]
    async with aiohttp.ClientSession(headers={"X-Baton-Tenant": tenant}) as http:
        for at in range(0, len(names), 4):
            talks = [converse(http, urls, name, named) for name in names[at : at + 4]]
            for usages in await asyncio.gather(*talks):
                for before, usage in pairwise(usages):
                    cached = usage["prompt_tokens_details"]["cached_tokens"]
                    assert cached > before["prompt_tokens"] - BLOCK_TOKENS
    turns = [turns_in(cell, tenant) for cell in (fleet.a, fleet.b)]
    print("conversations in each cell:", [len(each) for each in turns])
    assert all(turns) and turns[0] + turns[1] == dict.fromkeys(names, 6)
    assert not turns[0].keys() & turns[1].keys()


async def test_a_cell_is_drained_and_added_again_while_answers_go_on(fleet, http):
    def drain():
        wait_for_an_answer_midway(fleet.a)
        with fleet.logged(f"cell {fleet.a.address} is drained"):
            fleet.list_cells(fleet.b)
        fleet.a.wait_idle()

    def add():
        assert not fleet.a.requests()
        fleet.list_cells(fleet.a, fleet.b)
        wait_for_an_answer_midway(fleet.a)

    async with SteadyLoad(http, streams=10, answer_tokens=80, as_text=True) as load:
        await load.pause_after_s(drain)
        await load.pause_after_s(add)


async def test_no_answer_is_lost_or_changed_when_a_whole_cell_freezes(fleet, http):
    parts = [fleet.b.scheduler, *fleet.b.workers.values()]

    def freeze():
        wait_for_an_answer_midway(fleet.b)
        for part in parts:
            part.freeze()

    async with SteadyLoad(http, streams=10, answer_tokens=80, as_text=True) as load:
        with fleet.logged(f"cell {fleet.b.address} is down"):
            print("longest pause, s:", await load.pause_after_s(freeze))
    with fleet.logged(f"cell {fleet.b.address} answers again"):
        for part in parts:
            part.thaw()
    fleet.b.wait_ready(), fleet.b.wait_idle()


async def test_no_answer_is_lost_or_changed_when_a_whole_cell_is_killed(fleet, http):
    def kill():
        wait_for_an_answer_midway(fleet.a)
        for part in (fleet.a.scheduler, *fleet.a.workers.values()):
            part.kill()

    async with SteadyLoad(http, streams=20, answer_tokens=80, as_text=True) as load:
        print("longest pause, s:", await load.pause_after_s(kill))
    assert load.answers >= 40
    fleet.b.wait_idle()
