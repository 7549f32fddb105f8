"""The protos follow buf's rules, and keep the promises of the released contract."""

import shutil
import subprocess

import pytest

from tests.support.examples import NODE_MODULES, ROOT, tool

pytestmark = pytest.mark.integration

RELEASED = ROOT / "protos/released.binpb"


def buf(folder, *arguments):
    command = [tool(NODE_MODULES / ".bin/buf"), *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


@pytest.fixture
def edited(tmp_path):
    def edit(old, new):
        shutil.copytree(ROOT / "protos", tmp_path / "protos")
        shutil.copy(ROOT / "buf.yaml", tmp_path)
        proto = tmp_path / "protos/baton/v1/common.proto"
        assert old in proto.read_text()
        proto.write_text(proto.read_text().replace(old, new))
        return tmp_path

    return edit


def test_the_protos_pass_lint():
    done = buf(ROOT, "lint")
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_protos_break_nothing_that_was_released():
    done = buf(ROOT, "breaking", "--against", RELEASED)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_badly_named_field_is_caught(edited):
    done = buf(edited("int32 top_k = 3;", "int32 topK = 3;"), "lint")
    assert done.returncode == 100
    assert '"topK" should be lower_snake_case' in done.stdout


def test_a_removed_field_is_caught(edited):
    done = buf(edited("int32 top_k = 3;", ""), "breaking", "--against", RELEASED)
    assert done.returncode == 100
    assert 'field "3" with name "top_k" on message "Sampling" was deleted' in done.stdout
