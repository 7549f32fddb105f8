"""What the SDK does for the smallest engine: attaching, epochs, heartbeats and faults."""

import asyncio
import threading

import grpc
import pytest

from baton.errors import StartupError
from baton.v1 import worker_pb2 as pb
from baton.worker import Engine, serve
from tests.support.fakes.worker_script import ScriptedScheduler, batch, grant, place, whole

POISON = 666


class Counting(Engine):
    """Answers 1, 2, 3 with 4, 5, 6. A test can hold its step or break it."""

    def __init__(self):
        self.may_step = threading.Event()
        self.may_step.set()
        self.stepping = threading.Event()
        self.most_at_once = 100
        self.device_works = True
        self.released = []

    def describe(self):
        return pb.Hello(model=pb.ModelInfo(name="counting", context_tokens=20, vocab_size=1000))

    def step(self, work):
        self.stepping.set()
        self.may_step.wait()
        if len(work) > self.most_at_once:
            raise MemoryError
        if any(POISON in item.sequence.token_ids for item in work):
            raise ValueError(f"cannot compute {POISON}")
        return [item.sequence.token_ids[-1] + 1 for item in work if item.samples]

    def release(self, sequence):
        self.released.append(sequence.attempt)

    def check_device(self):
        if not self.device_works:
            raise RuntimeError("illegal memory access\nand much advice")


@pytest.fixture
async def scheduler():
    async with ScriptedScheduler() as scripted:
        yield scripted


@pytest.fixture
def engine():
    return Counting()


@pytest.fixture
async def serving(scheduler, engine):
    return scheduler.run(serve(lambda: engine, scheduler.address, name="w"))


@pytest.fixture
async def worker(scheduler, serving):
    return await scheduler.joined("w")


async def test_an_answer_ends_at_max_tokens_or_at_the_context(worker):
    worker.order(*whole(1, [1, 2, 3], 3), *whole(2, [7] * 18, 100))
    assert await worker.answer(1) == [4, 5, 6]
    assert await worker.answer(2) == [8, 9]


async def test_heartbeats_go_on_in_the_middle_of_a_step(worker, engine):
    engine.may_step.clear()
    worker.order(*whole(1, [1], 1))
    await asyncio.to_thread(engine.stepping.wait)
    before = worker.heartbeats
    await worker.until(lambda: worker.heartbeats >= before + 3)
    assert worker.reports == []
    engine.may_step.set()
    assert await worker.answer(1) == [2]


async def test_a_step_of_a_lost_epoch_is_waited_for_and_never_reported(scheduler, worker, engine):
    engine.may_step.clear()
    worker.order(*whole(1, [1]), *whole(2, [1]))
    await asyncio.to_thread(engine.stepping.wait)
    worker.cut()
    joining = asyncio.create_task(scheduler.joined("w"))
    done, _ = await asyncio.wait([joining], timeout=0.3)
    assert not done
    engine.may_step.set()
    again = await joining
    assert sorted(engine.released) == [1, 2]
    await again.settle()
    assert again.reports == [pb.Report(batch=pb.BatchDone())]


async def test_it_keeps_trying_until_it_is_welcomed(scheduler, engine):
    scheduler.refusals = [grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.RESOURCE_EXHAUSTED]
    scheduler.run(serve(lambda: engine, scheduler.address, name="w"))
    worker = await scheduler.joined("w")
    assert (scheduler.refusals, worker.hello.model.tokenizer_digest) == ([], "")


@pytest.mark.parametrize(
    "code", ["INVALID_ARGUMENT", "FAILED_PRECONDITION", "UNAUTHENTICATED", "PERMISSION_DENIED"]
)
async def test_it_gives_up_when_refused_in_place_of_a_welcome(scheduler, engine, code):
    scheduler.refusals = [grpc.StatusCode[code]]
    with pytest.raises(StartupError, match=f"refused this worker: {code}: as the test asked"):
        await serve(lambda: engine, scheduler.address)


async def test_after_a_welcome_only_a_taken_name_makes_it_give_up(scheduler, serving, worker):
    worker.cut(grpc.StatusCode.INVALID_ARGUMENT)
    (await scheduler.joined("w")).cut(grpc.StatusCode.ALREADY_EXISTS)
    with pytest.raises(StartupError, match="took this one's name"):
        await serving


async def test_an_error_fails_only_the_sequence_at_fault_and_quotes_no_token(worker, caplog):
    prompts = [[10], [20], [POISON], [30], [40]]
    worker.order(*(place(i, prompt, 2) for i, prompt in enumerate(prompts)))
    worker.order(*map(grant, range(5)), batch(*((i, 0, 1) for i in range(5))))
    assert (await worker.next_update(2, "FAILED")).error == "the engine raised ValueError"
    assert [await worker.answer(i) for i in (0, 1, 3, 4)] == [
        [11, 12],
        [21, 22],
        [31, 32],
        [41, 42],
    ]
    assert list(worker.batches[0].computed) == [1, 1, 0, 1, 1]
    assert "ValueError" in caplog.text
    assert "compute 666" not in caplog.text


async def test_a_step_too_large_for_memory_is_run_in_parts(worker, engine):
    engine.most_at_once = 1
    worker.order(*whole(1, [10], 3), *whole(2, [20], 3), *whole(3, [30], 3))
    assert [await worker.answer(i) for i in (1, 2, 3)] == [[11, 12, 13], [21, 22, 23], [31, 32, 33]]


async def test_a_broken_device_ends_the_worker_and_blames_no_request(serving, worker, engine):
    engine.device_works = False
    worker.order(*whole(1, [POISON]))
    with pytest.raises(StartupError, match=r"no longer works \(illegal memory access\)"):
        await serving
    assert worker.reports == []


async def test_a_taken_name_is_noticed_even_while_reports_are_being_written(scheduler, engine):
    hello = pb.Hello(model=pb.ModelInfo(context_tokens=100_000, vocab_size=1000))
    engine.describe, engine.step = lambda: hello, lambda work: [0] * len(work)
    for _ in range(20):
        serving = scheduler.run(serve(lambda: engine, scheduler.address, name="w"))
        worker = await scheduler.joined("w")
        worker.order(*whole(1, [1], 1000))
        await worker.until(lambda worker=worker: worker.tokens[1])
        worker.cut(grpc.StatusCode.ALREADY_EXISTS)
        with pytest.raises(StartupError, match="took this one's name"):
            await asyncio.wait_for(serving, 30)
