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


@functools.cache
def _source(path):
    return path.read_text()


def _follows_the_device(path):
    """The kernels' tests run on a GPU if there is one, and otherwise in Triton's interpreter."""
    return "\nfrom tests.support.models.kernels import" in _source(path)


def _has_gpu_tests(path):
    if path.is_dir():
        return any(map(_has_gpu_tests, path.rglob("test_*.py")))
    return path.suffix == ".py" and (_follows_the_device(path) or "mark.gpu" in _source(path))


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports no other tests, since a GPU's machine may lack the packages they need."""
    wanted = config.getoption("markexpr")
    only_gpu = "gpu" in wanted.split(" and ") and " or " not in wanted
    return (only_gpu and not _has_gpu_tests(collection_path)) or None


def pytest_itemcollected(item):
    if _follows_the_device(item.path) and not item.get_closest_marker("gpu"):
        item.add_marker(pytest.mark.gpu(or_interpreter=True))


def pytest_runtest_setup(item):
    gpu = item.get_closest_marker("gpu")
    if gpu and not gpu.kwargs.get("or_interpreter") and not _has_gpu():
        pytest.skip("needs a CUDA device")
