"""The checks notice a break. Each test damages a copy of the release, which never changes."""

import shutil

import pytest

from tests.compatibility import python_api, surface
from tests.compatibility.release import extract

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("surface")]


@pytest.fixture
def edited(release, tmp_path):
    """Edits a copy of the release, so the paths below are the release's and never move."""

    def edit(*changes):
        tree = shutil.copytree(release, tmp_path / "edited")
        for path, old, new in changes:
            text = (tree / path).read_text()
            assert old in text
            (tree / path).write_text(text.replace(old, new))
        return tree

    return edit


def test_a_removed_name_argument_or_member_is_caught(release, edited):
    tree = edited(
        ("baton/profile.py", "def save_profile(", "def write_profile("),
        ("baton/client/sync.py", "def wait_ready(", "def wait("),
        ("baton/vllm/scheduler.py", "class BatonScheduler", "class Scheduler"),
        ("prefill_worker/__init__.py", "def serve(settings", "def serve(options"),
        ("scheduler_svc/core/request.py", "    tenant: str", "    owner: str"),
    )
    found = "\n".join(python_api.breakages(release, tree))
    assert "baton.profile.save_profile: Public object was removed" in found
    assert "baton.client.Client: wait_ready" in found
    assert "BatonScheduler: Public object was removed" in found
    assert "prefill_worker.serve: serve(settings): Parameter was removed" in found
    assert "policies.Request: tenant" in found


def test_private_names_may_change_and_public_ones_may_become_aliases(release, edited):
    tree = edited(
        ("scheduler_svc/core/request.py", "    claim: ", "    nominated: "),
        ("scheduler_svc/core/books.py", "class Books", "class SchedulerState"),
        ("baton/profile.py", "def save_profile(", "save_profile = write\ndef write("),
    )
    assert python_api.breakages(release, tree) == []


def test_a_removed_flag_choice_or_command_is_caught(release, edited):
    tree = edited(
        ("scheduler_svc/core/settings.py", "    max_wait_s:", "    longest_wait_s:"),
        ("baton_cli/service.py", ', "json"', ""),
        ("baton_cli/commands/__init__.py", '    "drain":', '    # "drain":'),
    )
    gone = surface.flags(release) - surface.flags(tree)
    assert {"baton scheduler --max-wait-s", "baton decode --log-format json", "baton drain"} <= gone
    assert "baton scheduler --port" not in gone


def test_a_renamed_route_metric_or_span_is_caught(release, edited):
    tree = edited(
        ("baton/gateway/door.py", '"/v1/models/{', '"/v1/model/{'),
        ("scheduler_svc/server/insight/metrics.py", "baton_sequence_slots", "baton_slots"),
        ("scheduler_svc/server/insight/phases.py", '"baton.restore"', '"baton.swap_in"'),
    )
    gone = surface.wire_names(release) - surface.wire_names(tree)
    assert gone == {"baton_sequence_slots", "baton.restore", "/v1/models/{}"}


def test_a_removed_chart_value_is_caught(release, edited):
    tree = edited(
        ("deploy/helm/baton/values.yaml", "  replicas:", "  copies:"),
        ("deploy/helm/baton/values.schema.json", '"replicas"', '"copies"'),
    )
    gone = surface.chart_values(release) - surface.chart_values(tree)
    assert {"default .scheduler.replicas", "schema .scheduler.replicas"} <= gone


@pytest.mark.parametrize("new", ["", "int32 top_k = 33;", "float top_k = 3;", "int32 k = 3;"])
def test_a_removed_or_changed_proto_field_is_caught(release, edited, new):
    tree = edited(("protos/baton/v1/common.proto", "int32 top_k = 3;", new))
    (gone,) = surface.proto_fields(release) - surface.proto_fields(tree)
    assert gone.startswith("baton/v1/common.proto:Sampling:top_k number=3")


def test_a_clone_without_the_release_is_told_how_to_get_it(tmp_path):
    with pytest.raises(LookupError, match="git fetch --unshallow"):
        extract(tmp_path, "0000000")
