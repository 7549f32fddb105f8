"""In float32, a cluster's greedy tokens are transformers', whatever happens to a request."""

from dataclasses import dataclass

import pytest

from tests.support import checkpoints
from tests.support.checkpoints import random_prompt
from tests.support.cluster import Cluster, read_tokens, wait_until

pytestmark = pytest.mark.timeout(400)


@dataclass(frozen=True)
class Shape:
    family: str
    block_tokens: int
    batch_tokens: int
    transport: str = "local"

    @property
    def kv_tokens(self):
        """Room for an answer that outlasts whatever a test does while it runs."""
        return 256 if self.family == "smollm2" else 2048


def shape(*fields, slow=False):
    name = "-".join(map(str, fields))
    marks = [pytest.mark.xdist_group(name), *([pytest.mark.slow] if slow else [])]
    return pytest.param(Shape(*fields), id=name, marks=marks)


SHAPES = [
    shape("llama", 16, 37),
    shape("qwen2", 4, 2048, "grpc", slow=True),
    shape("qwen3", 32, 100, "grpc", slow=True),
    shape("smollm2", 16, 64, slow=True),
    shape("llama", 1, 7, "grpc", slow=True),
    shape("qwen2", 64, 33, slow=True),
    shape("qwen3", 8, 256, slow=True),
]


def checkpoint(family, folder):
    if family == "smollm2":
        return checkpoints.SMOLLM2
    return checkpoints.write_checkpoint(folder / family, family)


def assert_greedy(model, prompt, answer):
    """If each token is transformers' choice after those before it, so is the whole answer."""
    logits = checkpoints.reference_logits(model, prompt + answer[:-1])
    assert answer == logits[len(prompt) - 1 :].argmax(-1).tolist()


class Rig:
    """A prefill worker, and a decode worker with two slots, for one model.

    Loading is the slow part, so the workers stay, and each test gets a new scheduler.
    """

    def __init__(self, cluster, model, shape):
        self.cluster, self.model, self.kv_tokens = cluster, model, shape.kv_tokens
        self._flags = {
            "model": model,
            "dtype": "float32",
            "block_tokens": shape.block_tokens,
            "batch_tokens": shape.batch_tokens,
            "kv_transport": shape.transport,
        }
        cluster.add("prefill", kv_tokens=2 * self.kv_tokens, **self._flags)
        self.add_decode("large", kv_tokens=self.kv_tokens, max_sequences=2)

    def add_decode(self, name, **limits):
        return self.cluster.add("decode", name, **limits, **self._flags)

    def schedule(self, **flags):
        self.cluster.replace_scheduler(**{"lending": False} | flags)
        self.cluster.wait_ready()

    def send(self, prompt, max_tokens, **options):
        stream = self.cluster.client.generate(
            prompt, max_tokens=max_tokens, ignore_eos=True, **options
        )
        return Sent(self.model, prompt, stream)

    def background(self, seed, share=1.0):
        """A request that is decoding, and would go on until it filled that share of the KV."""
        prompt = random_prompt(self.kv_tokens // 4, seed)
        sent = self.send(prompt, int(share * self.kv_tokens) - len(prompt), priority=10)
        sent.read(2)
        return sent

    def chunk_tokens(self, worker):
        return sum(step.chunk_tokens for step in self.cluster.client.steps(worker))


class Sent:
    def __init__(self, model, prompt, stream):
        self.model, self.prompt, self.stream, self.token_ids = model, prompt, stream, []

    def read(self, count):
        self.token_ids += read_tokens(self.stream, count)

    def finish(self):
        answer = self.stream.result()
        assert_greedy(self.model, self.prompt, answer.token_ids)
        return answer.usage

    def check_and_cancel(self, cluster):
        """Checks the answer to well past where it is now, and returns its state."""
        state = cluster.requests()[self.stream.request_id]
        self.read(state.output_tokens + 8 - len(self.token_ids))
        state = cluster.requests()[self.stream.request_id]
        self.stream.cancel()
        assert_greedy(self.model, self.prompt, self.token_ids)
        return state


@pytest.fixture(scope="module", params=SHAPES)
def rig(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rig")
    with Cluster(folder) as cluster:
        yield Rig(cluster, checkpoint(request.param.family, folder), request.param)


@pytest.mark.xdist_group("families")
def test_every_family_answers_as_transformers_does_on_one_scheduler(tmp_path):
    sizes = {"smollm2": (16, 24), "qwen2": (4, 2048), "qwen3": (32, 19)}
    prompts = [random_prompt(length) for length in (1, 32, 45)]
    with Cluster(tmp_path, lending=False) as cluster:
        models = {family: checkpoint(family, tmp_path) for family in sizes}
        for family, (block_tokens, batch_tokens) in sizes.items():
            flags = {"block_tokens": block_tokens, "batch_tokens": batch_tokens, "kv_tokens": 512}
            flags |= {"model": models[family], "served_model_name": family}
            if family == "smollm2":
                cluster.add_pair(**flags)
            else:  # one process fewer to load; SHAPES has these with the phases apart
                cluster.add("decode", mixed=True, **flags)
        cluster.wait_ready()
        streams = [
            (family, p, cluster.client.generate(p, model=family, max_tokens=10, ignore_eos=True))
            for family in sizes
            for p in prompts
        ]
        for family, prompt, stream in streams:
            expected = checkpoints.reference_answer(models[family], prompt, 10)
            assert stream.result().token_ids == expected, family


def test_in_a_batch_and_with_a_cache_hit(rig):
    rig.schedule()
    batch = [rig.send(random_prompt(length), 24) for length in (1, 16, 70, 33)]
    assert [sent.finish().output_tokens for sent in batch] == [24] * 4
    assert max(step.decodes for step in rig.cluster.client.steps("large")) == 2
    assert rig.send(random_prompt(70) + random_prompt(5), 12).finish().cached_tokens >= 64


def test_on_a_lent_worker(rig):
    rig.schedule(lending=True)
    background = [rig.background(seed, share=0.5) for seed in (1, 2, 3)]  # `large` has two slots
    assert "prefill-0" in {sent.check_and_cancel(rig.cluster).worker for sent in background[::-1]}
    assert any(step.decodes for step in rig.cluster.client.steps("prefill-0"))


def test_across_a_pause(rig):
    rig.schedule(preemption_mode="pause")
    background = [rig.background(seed, share=0.45) for seed in (4, 5)]
    rig.send(random_prompt(3), 4, priority=0).finish()
    assert sum(sent.check_and_cancel(rig.cluster).preemptions for sent in background) == 1
    assert rig.chunk_tokens("prefill-0") == 2 * (rig.kv_tokens // 4) + 3


@pytest.mark.parametrize(
    "mode", ["swap", "recompute", pytest.param("auto", marks=pytest.mark.slow)]
)
def test_across_the_loss_of_its_kv(rig, mode):
    rig.schedule(preemption_mode=mode)
    victim = rig.background(mode)
    urgent = rig.send(random_prompt(rig.kv_tokens * 13 // 16, mode), 4, priority=0)
    urgent.stream.result()
    assert victim.check_and_cancel(rig.cluster).preemptions == 1
    urgent.finish()
    computed_again = rig.chunk_tokens("prefill-0") - len(victim.prompt) - len(urgent.prompt)
    assert mode == "auto" or (computed_again > 0) == (mode == "recompute")


def test_across_a_move(rig):
    small = rig.add_decode("small", kv_tokens=rig.kv_tokens * 3 // 4)
    try:
        rig.schedule(preemption_mode="move")
        # Of two equal requests, one goes to each worker. Only `large` can hold the urgent one.
        background = [rig.background(seed, share=0.7) for seed in (6, 7)]
        on = {rig.cluster.requests()[s.stream.request_id].worker: s for s in background}
        on["small"].stream.cancel()
        wait_until(lambda: len(rig.cluster.requests()) == 1)
        urgent = rig.send(random_prompt(rig.kv_tokens * 13 // 16), 4, priority=0)
        urgent.stream.result()
        state = on["large"].check_and_cancel(rig.cluster)
        assert (state.worker, state.preemptions) == ("small", 1)
        urgent.finish()
        assert rig.chunk_tokens("prefill-0") == 2 * (rig.kv_tokens // 4) + len(urgent.prompt)
    finally:
        small.kill()
