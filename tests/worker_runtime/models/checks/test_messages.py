import io

import pytest

from prefill_worker.settings import PrefillSettings
from worker_runtime.fast_paths import AUTO, FastPath
from worker_runtime.models.checks.case import STAND_IN, Case
from worker_runtime.models.checks.messages import receive, send
from worker_runtime.settings import ModelSettings


@pytest.mark.parametrize("settings", [ModelSettings(model="a\nb"), PrefillSettings(lending=False)])
def test_a_checks_arguments_arrive_as_they_were(settings):
    values = [Case.of(settings, "cuda:0", "float16", STAND_IN), FastPath.CUDNN, AUTO, {"size": 3}]
    send(stream := io.BytesIO(), *values)
    found = receive(io.BytesIO(stream.getvalue()))
    assert found == values
    assert {type(path) for path in [found[1], *found[2]]} == {FastPath}


def test_a_line_that_a_crash_cut_short_is_the_end():
    with pytest.raises(EOFError):
        receive(io.BytesIO(b'["stage", "capt'))
