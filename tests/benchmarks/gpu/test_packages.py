"""The command needs only the working tree and the packages on its two lists."""

import importlib.metadata
import os
import re
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.gpu.main import PARTS, ROOT
from benchmarks.gpu.results import Results


def listed(name):
    lines = (ROOT / "benchmarks/gpu/packages" / name).read_text().splitlines()
    return {line for line in lines if not line.startswith("#")}


IMAGE, CARRIED = listed("image.txt"), listed("carried.txt")


def needs(package):
    wanted = map(Requirement, importlib.metadata.requires(package) or ())
    always = (each for each in wanted if not each.marker or each.marker.evaluate({"extra": ""}))
    return {canonicalize_name(each.name) for each in always}


def with_needs(packages):
    found = set(packages)
    while more := set().union(*map(needs, found)) - found:
        found |= more
    return found


def imported_packages(*folders):
    """Those that the source names, found without running it. A namespace gives all its packages."""
    sources = (path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.py"))
    names = set(re.findall(r"^ *(?:import|from) (\w+)", "\n".join(sources), re.MULTILINE))
    packages = importlib.metadata.packages_distributions()
    return {canonicalize_name(each) for name in names for each in packages.get(name, ())}


def test_what_a_carried_package_needs_is_on_a_list():
    assert set().union(*map(needs, CARRIED)) - CARRIED - IMAGE == set()


def test_each_carried_package_has_a_version_in_the_lock():
    lock = (ROOT / "requirements.lock").read_text()
    assert CARRIED - set(re.findall(r"^(\S+)==", lock, re.MULTILINE)) == set()


@pytest.mark.slow
def test_the_lists_follow_what_is_imported():
    imported = imported_packages("baton", "baton_cli", "scheduler_svc", "worker_runtime")
    assert CARRIED - with_needs(imported) == {"pytest-asyncio"}
    # Another version of the image's packages may bring other dependencies along.
    by_chance = with_needs(IMAGE) - IMAGE - CARRIED
    assert (imported | imported_packages("benchmarks/gpu")) & by_chance == set()


def importable_parts(package):
    """Its folders and files under site-packages. A namespace's folder is not its alone."""
    distribution = importlib.metadata.distribution(package)
    files = {Path(file) for file in distribution.files if file.parts[0] != ".."}
    whole = {file.parent for file in files if file.name in ("__init__.py", "METADATA")}
    for part in {next((p for p in reversed(f.parents) if p in whole), f) for f in files}:
        yield part, distribution.locate_file(part)


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """A Python that has the listed packages and no other, not even Baton."""
    home = tmp_path_factory.mktemp("bare")
    venv.create(home, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    for package in with_needs(IMAGE) | CARRIED:
        for part, source in importable_parts(package):
            (site / part).parent.mkdir(parents=True, exist_ok=True)
            if not (site / part).is_symlink():
                (site / part).symlink_to(source)
    cleared = ("PYTHONPATH", "PYTEST_", "HF_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(cleared)}
    env |= {"HF_HOME": str(home / "no-models"), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}

    def run(*arguments, cwd=home):
        command = [home / "bin/python", *arguments]
        return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)

    return run


@pytest.mark.slow
@pytest.mark.xdist_group("bare")
class TestWithOnlyTheListedPackages:
    @pytest.mark.parametrize("module", ["baton", "trustme", "opentelemetry.exporter"])
    def test_others_cannot_be_imported(self, bare_python, module):
        assert f"No module named '{module}'" in bare_python("-c", f"import {module}").stderr

    def test_the_gpu_tests_are_collected_with_those_of_the_kernels(self, bare_python):
        done = bare_python("-m", "pytest", "-m", "gpu", "--collect-only", "-q", cwd=ROOT)
        assert done.returncode == 0, done.stdout
        assert "test_cuda.py::" in done.stdout and "kernels/test_attention.py::" in done.stdout

    @pytest.mark.timeout(900)
    def test_the_tiny_form_gives_every_figure(self, bare_python, tmp_path):
        parts = [part for part in PARTS if part != "split-variants"]  # which import nothing more
        flags = ["--tiny", "--out", tmp_path, "--only", *parts]
        done = bare_python(ROOT / "benchmarks/gpu.py", *flags)
        assert done.returncode == 0, done.stdout + done.stderr
        lines = (tmp_path / "report.md").read_text().splitlines()
        assert {line.split(" | ")[0] for line in lines if "not measured" in line} == {
            "| GPU busy in steady decode, %"
        }
        (run,) = Results(tmp_path).read().values()
        assert min(run[job]["resumed"] for job in ("mixed", "split")) >= 1
