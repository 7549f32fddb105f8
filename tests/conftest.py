import atexit
import functools
import os
import shutil
import signal
import tempfile
import uuid
from pathlib import Path

import pytest

# A developer's own settings must not reach the processes under test.
for _name in [name for name in os.environ if name.startswith(("BATON_", "OTEL_"))]:
    del os.environ[_name]

# Nor may a gateway's default database be in the developer's data folder.
_DATA = os.environ["XDG_DATA_HOME"] = tempfile.mkdtemp(prefix="baton-data-")
atexit.register(shutil.rmtree, _DATA, ignore_errors=True)

# A shell's background job ignores Ctrl-C, and so would each process that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def data_folder():
    """Tests may get the same port, and so would get the same default database."""
    folder = os.environ["XDG_DATA_HOME"] = os.path.join(_DATA, uuid.uuid4().hex)
    yield Path(folder, "baton")
    os.environ["XDG_DATA_HOME"] = _DATA


@pytest.fixture
def database_url(tmp_path):
    """Of an empty one. tests/integration/test_postgres.py runs tests again with another."""
    return f"sqlite:///{tmp_path}/baton.db"


@pytest.fixture
async def database(database_url):
    from tests.support.databases import opened

    async with opened(database_url) as database:
        yield database


@pytest.fixture
async def stored(tmp_path, database_url):
    from tests.support.rigs.stored_rig import storing

    async with storing(tmp_path, database_url) as rig:
        yield rig


@pytest.fixture
def postgres():
    """A server of the test's own, for integration tests."""
    from tests.support.databases import PostgresServer

    with PostgresServer() as server:
        yield server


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
