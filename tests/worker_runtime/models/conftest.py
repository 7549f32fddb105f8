import shutil

import pytest

from tests.support.checkpoints import FAMILIES, write_checkpoint


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """A tiny checkpoint of each family. Tests that change one change a copy."""
    return {name: write_checkpoint(tmp_path_factory.mktemp(name), name) for name in FAMILIES}


@pytest.fixture
def folder(checkpoints, tmp_path):
    """A copy of the Llama."""
    return shutil.copytree(checkpoints["llama"], tmp_path / "model")
