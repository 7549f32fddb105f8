import functools

import pytest
import torch

from tests.support.models import tiny_gpu
from tests.support.pretended_cuda import is_pretended
from worker_runtime.fast_paths import ON_GPU, FastPath
from worker_runtime.models.checkpoint.config import BUILT_IN, parse_config
from worker_runtime.models.checks.case import Case
from worker_runtime.models.checks.sequence import check_paths
from worker_runtime.models.gpu import checks
from worker_runtime.settings import ModelSettings


@pytest.mark.gpu
@pytest.mark.timeout(400)
def test_every_fast_path_agrees_with_plain_torch():
    raw, settings = BUILT_IN["llama3-8b"], {}
    if is_pretended():
        raw, settings = tiny_gpu.CONFIG, tiny_gpu.SETTINGS
    case = Case.of(ModelSettings(**settings), "cuda:0", "bfloat16", parse_config(raw))
    checks.check_plain(case)
    verdicts = dict(check_paths(ON_GPU, functools.partial(checks.check_path, case)))
    if torch.cuda.get_device_capability() < (9, 0):
        assert verdicts.pop(FastPath.EARLY_LAUNCH).outcome == "not applicable"
    assert {path: str(v) for path, v in verdicts.items() if v.outcome != "ok"} == {}
