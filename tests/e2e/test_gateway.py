"""`baton gateway` as a process."""

import asyncio
import signal

import aiohttp

from baton_cli.local.machine import reserve_port
from tests.support.cluster import HOST, Part, as_flags
from tests.support.fakes.scripted_scheduler import ScriptedScheduler
from tests.support.rigs.server_rig import until


async def test_a_signal_lets_an_answer_go_on_and_a_second_ends_it(tmp_path):
    scheduler, port = ScriptedScheduler(), reserve_port(HOST, 0)
    await scheduler.start()
    flags = as_flags(scheduler=scheduler.address, http_port=port, drain_timeout_s=600)
    gateway = Part("gateway", ["gateway", "--exit-with-stdin", *flags], tmp_path)
    try:
        await until(lambda: "serving" in gateway.log())
        async with aiohttp.ClientSession(f"http://{HOST}:{port}") as session:
            body, key = {"prompt": "a secret", "stream": True}, {"Authorization": "Bearer secret"}
            call = asyncio.ensure_future(session.post("/v1/completions", json=body, headers=key))
            start = await scheduler.accept()
            gateway.process.send_signal(signal.SIGTERM)
            await until(lambda: "stopping" in gateway.log())
            scheduler.emit(start, [1], "still here")
            response = await call
            assert b"still here" in await response.content.readline()
            gateway.process.send_signal(signal.SIGTERM)
            assert "the gateway has stopped" in await response.text()
        assert await asyncio.to_thread(gateway.wait) == 0
        assert "Traceback" not in gateway.log() and "secret" not in gateway.log()
    finally:
        gateway.kill()
        await scheduler.stop()
