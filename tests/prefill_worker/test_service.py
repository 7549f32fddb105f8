from unittest.mock import Mock

import pytest

from prefill_worker.service import service
from worker_runtime.settings import Phase, WorkerSettings
from worker_runtime.toy.pool import ToyPool


@pytest.mark.parametrize(
    ("lending", "phases"), [(True, Phase.PREFILL | Phase.DECODE), (False, Phase.PREFILL)]
)
def test_it_prepares_to_decode_only_if_it_may_be_lent(lending, phases):
    settings = service(WorkerSettings(lending=lending, batch_tokens=7)).settings
    assert (settings.phases, settings.batch_tokens) == (phases, 7)


def test_it_warms_up_the_sending_and_the_loading_of_kv():
    pool = Mock(wraps=ToyPool(1, 16))
    service(WorkerSettings()).warm_up(pool)
    assert [call[0] for call in pool.method_calls] == ["gather", "to_host", "scatter"]
