"""Generated files are current, the protocol is documented, and CI runs each test once."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]


def run_python(*arguments):
    subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, check=True)


def test_the_stubs_match_the_protos(tmp_path):
    def stubs(root):
        return {path.name: path.read_text() for path in (root / "baton/v1").glob("*_pb2*")}

    run_python("scripts/generate_stubs.py", tmp_path)
    assert stubs(tmp_path) == stubs(ROOT), "run `make stubs`"


def test_the_reference_of_settings_is_current(tmp_path):
    committed = [ROOT / "docs/configuration.md", ROOT / "baton/cli/config_keys.txt"]
    run_python("scripts/generate_settings_reference.py", *(tmp_path / c.name for c in committed))
    for path in committed:
        assert (tmp_path / path.name).read_text() == path.read_text(), "run `make docs`"


def test_every_part_of_the_protocol_has_a_comment(tmp_path):
    output = tmp_path / "descriptors"
    flags = ["-Iprotos", "--include_source_info", f"--descriptor_set_out={output}"]
    protos = [path.relative_to(ROOT) for path in (ROOT / "protos").rglob("*.proto")]
    run_python("-m", "grpc_tools.protoc", *flags, *protos)
    comments = {}
    for file in FileDescriptorSet.FromString(output.read_bytes()).file:
        found = {tuple(at.path): at.leading_comments for at in file.source_code_info.location}
        comments |= {name: found[path].strip() for name, path in declarations(file, file.name, ())}
    assert comments["baton/v1/common.proto.Sampling.top_k"].startswith("Keeps only")
    assert [name for name, comment in comments.items() if not comment] == []


def declarations(parent, prefix, path):
    """The name and source path of each message, field, enum, value, service and method."""
    kinds = ("message_type", "nested_type", "field", "enum_type", "value", "service", "method")
    for field, children in parent.ListFields():
        for index, child in enumerate(children if field.name in kinds else ()):
            if not getattr(child.options, "map_entry", False):
                name, place = f"{prefix}.{child.name}", (*path, field.number, index)
                yield name, place
                yield from declarations(child, name, place)


def test_the_lock_pins_every_dependency_within_its_range():
    lines = (ROOT / "requirements.lock").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    locked = {pin.name: str(pin.specifier).removeprefix("==") for pin in pins}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for wanted in map(Requirement, project["dependencies"] + extras["worker"] + extras["dev"]):
        version = locked.get(canonicalize_name(wanted.name))
        assert version and version in wanted.specifier, f"{wanted}: run `make lock`"
    assert locked["torch"] == "2.13.0"


@pytest.mark.parametrize(
    ("marks", "target"),
    [
        ("", "test"),
        ("slow", "test-slow"),
        ("slow pretended_gpu", "test-gpu-coverage"),
        ("integration", "test-integration"),
        ("slow integration", "test-integration"),  # the only target that installs their programs
    ],
)
def test_one_target_runs_each_kind_of_test(marks, target):
    recipes = re.findall(r"^(test.*?):.*\n((?:\t.*\n)+)", (ROOT / "Makefile").read_text(), re.M)
    has = {mark: mark in marks.split() for mark in ("slow", "pretended_gpu", "integration")}
    chosen = [
        name
        for name, recipe in recipes
        if (found := re.search(r"PYTEST_ARGS\) -m ('.*'|\w+)", recipe))
        and eval(found[1].strip("'"), {}, has)
    ]
    assert chosen == [target]
