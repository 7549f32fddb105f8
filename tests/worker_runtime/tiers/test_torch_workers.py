"""In float32 a torch worker gives transformers' tokens, wherever its prefix came from."""

import pytest

from baton.v1 import worker_pb2 as pb
from tests.support.fakes.worker_script import batch, block_hashes, copy, grant, place, share, whole
from tests.support.models.checkpoints import random_prompt, reference_answer, write_checkpoint
from tests.support.rigs.tiers_rig import DEVICE, HOST, ids, save

PROMPT = random_prompt(50)
HASHES = block_hashes(PROMPT)
SETTINGS = {"dtype": "float32", "kv_tokens": 64, "threads": 1, "max_sequences": 2}


async def turn(worker, copy_id=None, source=None):
    """Returns the answer, and how many tokens of the prompt were computed."""
    worker.order(place(attempt := next(ids), PROMPT, 3))
    if copy_id:
        worker.order(copy(copy_id, HASHES, DEVICE, source))
        assert await worker.copied(copy_id) == (3, 3)
    _, [fresh] = await worker.run_batch((attempt, 0, 50))
    worker.order(grant(attempt))
    return await worker.answer(attempt), fresh


async def overwrite_device(worker):
    worker.order(*whole(attempt := next(ids), random_prompt(63, attempt), 1))
    await worker.answer(attempt)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("device", "model_impl", "transport"),
    [
        pytest.param("cpu", "baton", "local"),
        pytest.param("cpu", "transformers", "grpc", marks=pytest.mark.slow),
        pytest.param("cuda", "baton", "grpc", marks=pytest.mark.gpu),
        pytest.param("cuda", "transformers", "local", marks=pytest.mark.gpu),
    ],
)
async def test_every_way_to_a_prefix_gives_the_same_tokens(
    scheduler, tmp_path, device, model_impl, transport
):
    model = write_checkpoint(tmp_path)
    expected = reference_answer(model, PROMPT, 3)
    settings = SETTINGS | {"model": str(model), "device": device, "model_impl": model_impl}
    settings |= {"kv_transport": transport, "fast_paths": "none", "batch_tokens": 64}
    first, second = [await scheduler.toy(name, **settings) for name in ("first", "second")]
    first.order(*(share(copy_id, HASHES) for copy_id in (2, 3, 4)))
    assert await turn(first) == (expected, 50)
    assert await turn(first) == (expected, 2)
    assert await turn(second, 2, first) == (expected, 2)  # from its device

    await save(first, HASHES)
    for worker in (first, second):
        await overwrite_device(worker)
    assert await turn(second, 3, first) == (expected, 2)  # from its host

    second.order(copy(4, HASHES, HOST, first))
    assert await second.copied(4) == (3, 3)
    await overwrite_device(second)
    assert [await turn(worker, 5) for worker in (first, second)] == [(expected, 2)] * 2

    first.order(place(1, PROMPT, 3), batch((1, 0, 50)))
    await first.until(lambda: first.tokens[1])
    first.order(pb.Order(swap_out=1))
    await first.next_update(1, "SWAPPED_OUT")
    await overwrite_device(first)
    first.order(pb.Order(swap_in=1), grant(1))
    await first.next_update(1, "SWAPPED_IN")
    assert await first.answer(1) == expected
