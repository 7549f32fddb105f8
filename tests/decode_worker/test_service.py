import pytest

import decode_worker
from baton.v1 import common_pb2
from decode_worker import DecodeSettings
from decode_worker.service import service
from tests.support.fakes.worker_script import ScriptedScheduler
from worker_runtime.settings import Phase, WorkerSettings
from worker_runtime.toy.pool import ToyPool

BOTH = Phase.PREFILL | Phase.DECODE


@pytest.mark.parametrize(
    ("given", "phases"),
    [
        (WorkerSettings(), BOTH),
        (WorkerSettings(lending=False), Phase.DECODE),
        (DecodeSettings(lending=False, mixed=True), BOTH),
    ],
)
def test_it_prepares_to_prefill_only_if_it_may_have_to(given, phases):
    assert service(given).settings.phases == phases


@pytest.mark.parametrize(
    ("mixed", "role"), [(False, common_pb2.ROLE_DECODE), (True, common_pb2.ROLE_MIXED)]
)
async def test_serve_takes_plain_settings_and_warms_up_before_it_joins(mixed, role, monkeypatch):
    written = []
    monkeypatch.setattr(ToyPool, "scatter", lambda _, __, blocks: written.append(blocks))
    async with ScriptedScheduler() as scheduler:
        settings = WorkerSettings(model="toy", scheduler=scheduler.address, name="w")
        scheduler.run(decode_worker.serve(settings, mixed=mixed))
        hello = (await scheduler.joined("w")).hello
    assert (hello.role, hello.abilities.no_lending, written) == (role, False, [[0]])
