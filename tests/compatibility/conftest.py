import pytest

from tests.compatibility.release import extract


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The release's source tree."""
    return extract(tmp_path_factory.mktemp("release"))
