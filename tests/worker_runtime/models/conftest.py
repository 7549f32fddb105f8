import shutil

import pytest

from tests.support.models.checkpoints import FAMILIES, write_checkpoint

_PATCHES = pytest.MonkeyPatch()


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """A tiny checkpoint of each family. Tests that change one change a copy."""
    return {name: write_checkpoint(tmp_path_factory.mktemp(name), name) for name in FAMILIES}


@pytest.fixture
def folder(checkpoints, tmp_path):
    """A copy of the Llama."""
    return shutil.copytree(checkpoints["llama"], tmp_path / "model")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    """A worker gets by without a path that fails, and a test of that path must not.

    Each load would also check the paths in a child process, which `gpu/test_checks.py` does once.
    """
    if item.get_closest_marker("gpu"):
        from worker_runtime.models.checks.in_use import PathsInUse
        from worker_runtime.models.gpu.platform import GpuPlatform

        drop = PathsInUse.drop

        def drop_or_fail(in_use, path, verdict):
            assert verdict.outcome == "not applicable", f"{path}: {verdict}"
            drop(in_use, path, verdict)

        _PATCHES.setattr(PathsInUse, "drop", drop_or_fail)
        _PATCHES.setattr(GpuPlatform, "check", lambda platform, shape, dtype: None)
    return (yield)


def pytest_runtest_teardown():
    _PATCHES.undo()
