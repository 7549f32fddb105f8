import asyncio
import sys
from pathlib import Path

import pytest

from baton.net.tls import Certificates
from tests.support.rigs.secured import Authority
from worker_runtime.transfer.server import KvServer
from worker_runtime.transfer.service import KvService

PROBE = Path(__file__).resolve().parents[2] / "deploy/worker_probe.py"


async def probe(server):
    port = server.address.rpartition(":")[2]
    process = await asyncio.create_subprocess_exec(sys.executable, "-S", PROBE, port)
    return await process.wait()


@pytest.mark.parametrize("secured", [False, True])
async def test_the_probe_passes_only_while_the_worker_serves(tmp_path, secured):
    certificates = Certificates(Authority(tmp_path).issue()) if secured else None
    server = KvServer("127.0.0.1", 0, None, certificates, require_client_cert=secured)
    loading = await probe(server)
    await server.start(KvService.__new__(KvService))  # the probe calls no method
    serving = await probe(server)
    await server.stop()
    assert (loading, serving, await probe(server)) == (1, 0, 1)
