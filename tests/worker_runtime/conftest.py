import functools
import os

import pytest

from tests.support import pretended_cuda
from tests.support.models import tiny_gpu


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny_gpu.write_config(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def pretended_gpu(tmp_path_factory):
    """Makes a process's environment from the fields of a `pretended_cuda.Machine`."""
    run = tmp_path_factory.getbasetemp()
    remembered = (run.parent if "PYTEST_XDIST_WORKER" in os.environ else run) / "kernels"
    remembered.mkdir(exist_ok=True)
    return functools.partial(pretended_cuda.environment, remembered=str(remembered))
