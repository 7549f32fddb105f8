import functools
import os

import pytest

# A developer's own settings must not reach the processes under test.
for _name in [name for name in os.environ if name.startswith(("BATON_", "OTEL_"))]:
    del os.environ[_name]


@functools.cache
def _has_gpu():
    import torch

    return torch.cuda.is_available()


def pytest_configure():
    # Triton reads this when it is first imported, which any test that uses transformers may cause.
    # The driver is looked for first, to spare most machines the import of torch.
    if not (any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg"))) and _has_gpu()):
        os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs a CUDA device")
