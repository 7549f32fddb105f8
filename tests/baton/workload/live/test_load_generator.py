from itertools import pairwise
from types import SimpleNamespace

from baton.client import Usage
from baton.v1.scheduler_pb2 import ModelState
from baton.workload.agents import Agents, AgentSettings
from baton.workload.live.load_generator import LoadGenerator
from baton.workload.script import Script, closed_loop


class AnsweringClient:
    def __init__(self):
        self.turns = []

    async def count(self, prompt, on_progress, *, max_tokens, **options):
        answer = [len(self.turns)] * max_tokens
        self.turns.append((list(prompt), answer))
        on_progress(max_tokens)
        return SimpleNamespace(token_ids=answer, usage=Usage(len(prompt), max_tokens, 0, 0))


async def test_in_a_closed_loop_each_prompt_begins_with_the_last_one_and_its_real_answer():
    rows = Agents(AgentSettings(), 4096).rows(1, 9000)
    turns = [row._replace(arrival_s=0, think_ms=0) for row in rows if row.session_id == "agent-0-1"]
    client, script = AnsweringClient(), Script(closed_loop(turns))
    await LoadGenerator(client, ModelState(vocab_size=50_000), script, seed=0).send_all()
    assert [len(prompt) for prompt, _ in client.turns] == [row.input_length for row in turns]
    assert len(turns) > 5
    for (prompt, answer), (following, _) in pairwise(client.turns):
        assert following[: len(prompt) + len(answer)] == prompt + answer
