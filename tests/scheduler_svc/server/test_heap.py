import gc
import random

from baton import interpreter
from tests.support.rigs.server_rig import ask, serving


def unexplained_blocks():
    gc.collect()
    return interpreter._Heap.unexplained_blocks()


async def test_what_is_kept_of_ended_requests_is_not_taken_for_garbage():
    """Or each few thousand would bring a full collection, which stops every stream."""
    rng, count = random.Random(0), 2000
    async with serving() as rig:
        worker = await rig.worker()

        async def serve(requests):
            for _ in range(requests // 100):
                call = rig.many()
                asks = [ask(rng.randbytes(200), max_tokens=2) for _ in range(100)]
                for handle in await call.start(*asks):
                    await call.result(handle)
                await call.call.done_writing()
                await call.status()
            worker.orders.clear()

        await serve(200)
        before = unexplained_blocks()
        await serve(count)
        assert abs(unexplained_blocks() - before) / count < 20
