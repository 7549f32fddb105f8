"""In float32, a cluster's greedy tokens are transformers', whatever happens to a request."""

import uuid
from dataclasses import dataclass, field

import pytest

from baton.client import Stream
from tests.support.cluster import Cluster, read_tokens, wait_until
from tests.support.models import checkpoints
from tests.support.models.checkpoints import random_prompt
from worker_runtime.backend import Sampling

pytestmark = pytest.mark.timeout(400)

REAL = {"smollm2": checkpoints.SMOLLM2, "real-gpt2": checkpoints.GPT2}


@dataclass(frozen=True)
class Shape:
    family: str
    block_tokens: int
    batch_tokens: int
    transport: str = "local"

    @property
    def kv_tokens(self):
        """Room for an answer that outlasts whatever a test does while it runs."""
        return 512 if self.family in REAL else 2048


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
]


def checkpoint(family, folder):
    return REAL.get(family) or checkpoints.write_checkpoint(folder / family, family)


@dataclass
class Sent:
    prompt: list[int]
    stream: Stream
    token_ids: list[int] = field(default_factory=list)

    def read(self, count):
        self.token_ids += read_tokens(self.stream, count)

    def finish(self):
        answer = self.stream.result()
        self.token_ids = answer.token_ids
        return answer.usage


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
        self._sent = []
        self.cluster.replace_scheduler(**{"lending": False} | flags)
        self.cluster.wait_ready()

    def send(self, prompt, max_tokens, **options):
        client = self.cluster.client
        stream = client.generate(prompt, max_tokens=max_tokens, ignore_eos=True, **options)
        self._sent.append(Sent(prompt, stream))
        return self._sent[-1]

    def background(self, share):
        """A request that is decoding, and would go on until it filled that share of the KV."""
        prompt = random_prompt(self.kv_tokens // 8, len(self._sent))
        max_tokens = int(share * self.kv_tokens) - len(prompt)
        sent = self.send(prompt, max_tokens, priority=10, tenant=_new_tenant())
        sent.read(2)
        return sent

    def urgent(self, share):
        """Runs a request whose prompt takes that share of the KV."""
        prompt = random_prompt(int(share * self.kv_tokens))
        self.send(prompt, 4, priority=0, tenant=_new_tenant()).finish()

    def state(self, sent):
        return self.cluster.requests()[sent.stream.request_id]

    def stop(self, *background):
        """Reads the answers to well past where they are, cancels them, and returns their states."""
        for sent in background:
            sent.read(self.state(sent).output_tokens + 8 - len(sent.token_ids))
        states = [self.state(sent) for sent in background]
        for sent in background:
            sent.stream.cancel()
        return states

    def tokens_computed_again(self):
        steps = self.cluster.client.steps("prefill-0")
        return sum(step.chunk_tokens for step in steps) - sum(len(s.prompt) for s in self._sent)

    def assert_all_greedy(self):
        """If each token is transformers' choice after those before it, so is the whole answer."""
        for sent in self._sent:
            logits = checkpoints.reference_logits(self.model, sent.prompt + sent.token_ids[:-1])
            assert sent.token_ids == logits[len(sent.prompt) - 1 :].argmax(-1).tolist()


def _new_tenant():
    """It has nothing in the prefix cache, so its whole prompt is computed."""
    return uuid.uuid4().hex


@pytest.fixture(scope="module", params=SHAPES)
def rig(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rig")
    with Cluster(folder) as cluster:
        yield Rig(cluster, checkpoint(request.param.family, folder), request.param)


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("family", [*checkpoints.OTHER_FAMILIES, "real-gpt2"])
def test_through_transformers_code(tmp_path, family):
    """Each request is handed off, prompts come in chunks, and answers outrun any window."""
    with Cluster(tmp_path) as cluster:
        rig = Rig(cluster, checkpoint(family, tmp_path), Shape(family, 16, 37))
        cluster.wait_ready(timeout_s=400)
        test_in_a_batch_and_with_a_cache_hit(rig)
        for mode in ("swap", "recompute"):
            test_across_the_loss_of_its_kv(rig, mode)


def test_in_a_batch_and_with_a_cache_hit(rig):
    rig.schedule()
    batch = [rig.send(random_prompt(length), 48) for length in (1, 16, 70, 33)]
    assert [sent.finish().output_tokens for sent in batch] == [48] * 4
    assert max(step.decodes for step in rig.cluster.client.steps("large")) == 2
    assert rig.send(random_prompt(70) + random_prompt(5), 12).finish().cached_tokens >= 64
    rig.assert_all_greedy()


def test_on_a_lent_worker(rig):
    rig.schedule(lending=True)
    states = rig.stop(*(rig.background(0.48) for _ in range(3)))  # `large` has two slots
    assert "prefill-0" in {state.worker for state in states}
    assert any(step.decodes for step in rig.cluster.client.steps("prefill-0"))
    rig.assert_all_greedy()


def test_across_a_pause(rig):
    rig.schedule(preemption_mode="pause")
    background = [rig.background(0.48) for _ in range(2)]
    rig.urgent(0.01)
    assert sum(state.preemptions for state in rig.stop(*background)) == 1
    assert rig.tokens_computed_again() == 0
    rig.assert_all_greedy()


@pytest.mark.parametrize(
    "mode", ["swap", "recompute", pytest.param("auto", marks=pytest.mark.slow)]
)
def test_across_the_loss_of_its_kv(rig, mode):
    rig.schedule(preemption_mode=mode)
    victim = rig.background(1.0)
    rig.urgent(0.9)
    assert [state.preemptions for state in rig.stop(victim)] == [1]
    assert mode == "auto" or (rig.tokens_computed_again() > 0) == (mode == "recompute")
    rig.assert_all_greedy()


def test_across_a_move(rig):
    small = rig.add_decode("small", kv_tokens=rig.kv_tokens * 7 // 8)
    try:
        rig.schedule(preemption_mode="move")
        # Of two equal requests, one goes to each worker. Only `large` can hold the urgent one.
        on = {rig.state(sent).worker: sent for sent in (rig.background(0.8) for _ in range(2))}
        rig.stop(on["small"])
        wait_until(lambda: len(rig.cluster.requests()) == 1)
        rig.urgent(0.9)
        assert [(s.worker, s.preemptions) for s in rig.stop(on["large"])] == [("small", 1)]
        assert rig.tokens_computed_again() == 0
    finally:
        small.kill()
    rig.assert_all_greedy()


def test_penalties_and_logprobs_hold_across_the_hand_off(rig):
    rig.schedule()
    prompt = random_prompt(20)
    penalties = {"repetition_penalty": 1.5, "frequency_penalty": -2}
    answer = rig.send(prompt, 12, logprobs=2, **penalties).stream.result()
    history = prompt + answer.token_ids
    rows = checkpoints.reference_logits(rig.model, history[:-1])[19:]
    assert answer.token_ids != rows.argmax(1).tolist()
    for end, logits, (chosen, top) in zip(range(20, 32), rows, answer.logprobs, strict=True):
        penalized = checkpoints.reference_penalized(
            logits, history[:end], 20, Sampling(**penalties)
        )
        assert chosen.token_id == history[end] == penalized.argmax()
        assert chosen.logprob == pytest.approx(logits.log_softmax(0)[history[end]].item(), abs=1e-3)
        assert [candidate.token_id for candidate in top] == logits.topk(2).indices.tolist()
