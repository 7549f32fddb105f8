"""The facts about a machine that a bug report needs."""

import importlib.metadata
import os
import platform
import shutil
import subprocess
import sysconfig
from pathlib import Path

from worker_runtime.models.cuda_driver import find_driver

_PACKAGES = ("baton-scheduler", "torch", "triton", "transformers", "cuda-bindings")
# Named one by one, since other variables may hold keys.
_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "CUDA_LAUNCH_BLOCKING",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "TRITON_INTERPRET",
)
_TOOL_TIMEOUT_S = 20


def describe_machine() -> dict[str, str]:
    return {
        "system": platform.platform(),
        "python": platform.python_version(),
        **{name: _version(name) for name in _PACKAGES},
        "NVIDIA driver": _driver(),
        "C compiler": _compiler(),
        **{name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _driver() -> str:
    driver = find_driver()
    if driver is None:
        return "none"
    release = _ask("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    state = f"CUDA error {driver.error}" if driver.error else f"GPUs: {driver.gpus}"
    return ", ".join(filter(None, [release, str(driver), state]))


def _compiler() -> str:
    """Triton builds its launchers with it, and looks for one in this order."""
    command = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not (command and (version := _ask(command, "--version"))):
        return "none, and Triton needs one"
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    return version if has_headers else f"{version}, without Python.h, which Triton needs"


def _ask(*command: str) -> str:
    """The first line of a program's answer, or nothing."""
    try:
        answer = subprocess.check_output(
            command, stderr=subprocess.DEVNULL, errors="replace", timeout=_TOOL_TIMEOUT_S
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return answer.partition("\n")[0].strip()
