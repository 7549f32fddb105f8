"""Runs a container's command as a process on loopback, with only hosts, ports and paths swapped."""

import contextlib
import re
import subprocess
import sys

from baton_cli.local.machine import reserve_port
from tests.support.cluster import HOST, Part, wait_until
from tests.support.kube.control_plane import ROOT

_PROBE_EVERY_S = 0.5
_PORTS = ("50051", "50052", "8000", "8080")
_IN_THE_IMAGE = {"/opt/baton/worker_probe.py": str(ROOT / "deploy/worker_probe.py")}
_UNDER_TEST = {
    "BATON_EXIT_WITH_STDIN": "true",
    # On a loaded machine a healthy worker can be silent for longer than the default.
    "BATON_WORKER_TIMEOUT_S": "30",
    "BATON_STALL_TIMEOUT_S": "60",
}


class Container:
    """Each has its own port for each that it might use, as it would have its own address."""

    def __init__(self, name):
        self.name = name
        self.ports = {port: str(reserve_port(HOST, 0)) for port in _PORTS}
        self.swaps = {"0.0.0.0": HOST, **_IN_THE_IMAGE, **self.ports}
        self.part = None

    def address(self, port):
        return f"{HOST}:{self.ports[str(port)]}"

    def swap(self, text):
        longest_first = sorted(self.swaps, key=len, reverse=True)
        words = rf"(?<!\w)({'|'.join(map(re.escape, longest_first))})(?!\w)"
        return re.sub(words, lambda found: self.swaps[found[0]], text)

    def start(self, arguments, env, folder):
        arguments = [self.swap(argument) for argument in arguments]
        env = {name: self.swap(value) for name, value in env.items()}
        assert "--in-cluster" not in arguments and env["BATON_SCHEDULER"].startswith(HOST)
        self.part = Part(self.name, arguments, folder, env | _UNDER_TEST)

    def wait_for(self, probe, what):
        """A probe costs too much to be tried as often as other conditions are."""

        def passes():
            if probe():
                return True
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.part.process.wait(_PROBE_EVERY_S)
            self.check_alive()
            return False

        wait_until(passes, f"{self.name} to pass its {what}", timeout_s=150)

    def passes(self, command) -> bool:
        """Runs a probe that is a Python command."""
        assert command[0] == "python"
        words = [sys.executable, "-S", *map(self.swap, command[1:])]
        return subprocess.run(words, capture_output=True).returncode == 0

    def check_alive(self):
        died = self.part.expected_alive and self.part.process.poll() is not None
        assert not died, f"{self.name} exited:\n{self.part.log()}"

    def close(self):
        if self.part:
            self.part.kill()
