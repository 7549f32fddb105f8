"""Today's source offers all that the release offered. `make compat` runs this file."""

import pytest

from tests.compatibility import python_api, surface
from tests.compatibility.release import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("surface")]


def test_every_public_python_name_keeps_its_arguments_and_members(release):
    found = python_api.breakages(release, ROOT)
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    "listing", [surface.flags, surface.wire_names, surface.chart_values, surface.proto_fields]
)
def test_nothing_released_is_gone(release, listing):
    gone = sorted(listing(release) - listing(ROOT))
    assert not gone, "\n".join(gone)
