import functools

import pytest

from tests.support.models.checkpoints import write_checkpoint


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives a family's tiny checkpoint, which it writes once."""
    return functools.cache(lambda family: write_checkpoint(tmp_path_factory.mktemp(family), family))
