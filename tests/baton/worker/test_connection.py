"""What a worker logs while it has no scheduler."""

import asyncio
import logging

import decode_worker
from baton.worker import connection
from baton_cli.local.machine import reserve_port
from tests.support.rigs.server_rig import serving, until
from worker_runtime.settings import WorkerSettings


async def test_only_a_long_absence_of_the_scheduler_is_logged_and_in_few_words(caplog, monkeypatch):
    def logged(level):
        return [
            r.message for r in caplog.records if (r.name, r.levelno) == (connection.__name__, level)
        ]

    caplog.set_level(logging.DEBUG, connection.__name__)
    monkeypatch.setattr(connection, "_QUIET_S", 3600)
    port = reserve_port("127.0.0.1", 0)
    address = f"127.0.0.1:{port}"
    settings = WorkerSettings(model="toy", name="w", scheduler=address)
    worker = asyncio.create_task(decode_worker.serve(settings))
    try:
        await until(lambda: logged(logging.DEBUG))
        async with serving(port=port):
            await until(lambda: logged(logging.INFO))
            assert logged(logging.INFO) == [f"w joined the scheduler at {address}"]
            caplog.clear()
        await until(lambda: any("refused" in line for line in logged(logging.DEBUG)))
        assert not logged(logging.WARNING)
        monkeypatch.setattr(connection, "_QUIET_S", 0)
        assert await until(lambda: logged(logging.WARNING)) == [
            f"lost the scheduler at {address} (Connection refused)"
        ]
    finally:
        worker.cancel()
        await asyncio.gather(worker, return_exceptions=True)
