"""A worker that has only its own requests, as the vLLM plug-in, beside one that takes Baton's."""

from baton.v1 import worker_pb2 as pb
from tests.support.fakes.echo_worker import hello
from tests.support.rigs.server_rig import ask, serving, until


async def join_plug_in(rig):
    greeting = hello("plug-in", tokenizer=None)
    greeting.model.weights, greeting.model.vocab_size = "other", 50_000
    greeting.abilities.CopyFrom(pb.Abilities(self_paced=True, no_tokens=True))
    worker = rig.attach(greeting, steps=0)
    await until(lambda: worker.welcome)


async def test_it_keeps_out_no_worker_that_has_a_tokenizer():
    async with serving() as rig:
        await join_plug_in(rig)
        await rig.worker()
        assert len((await rig.many().run(ask("Hi", max_tokens=3))).token_ids) == 3


async def test_requests_that_wait_for_a_worker_to_return_outlive_its_joining():
    async with serving() as rig:
        (await rig.worker()).call.cancel()
        await rig.state(lambda model: not model.workers)
        many = rig.many()
        handle = await many.open(ask("Hi", max_tokens=3))
        await rig.state(lambda model: model.waiting)
        await join_plug_in(rig)
        await rig.worker("again")
        assert len((await many.result(handle)).token_ids) == 3
