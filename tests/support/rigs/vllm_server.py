"""A real `vllm serve` on this CPU. scripts/tools/vllm.sh installs it."""

import json
import os
import signal
import subprocess
import urllib.request
from contextlib import suppress
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from baton_cli.local.machine import reserve_port
from tests.support.cluster import HOST, as_flags, wait_until

ROOT = Path(__file__).resolve().parents[3]
# So that none of its processes outlives this one.
_UNTIL_STDIN_ENDS = '(read; kill -KILL 0) <&0 & exec bash "$0" "$@"'


class VllmServer:
    """Keywords are vLLM's flags. It starts at once, and `wait_ready` waits for it."""

    def __init__(self, folder, model, env=None, **flags):
        port = reserve_port(HOST, 0)
        self.url = f"http://{HOST}:{port}"
        self._folder = Path(folder)
        self._folder.mkdir(exist_ok=True)
        (self._folder / "steps").touch()
        self.set_step_s(0)
        flags |= {"port": port, "worker_cls": "tests.support.fakes.vllm_paced.PacedWorker"}
        own = {"PACE_FOLDER": self._folder, "VLLM_NIXL_SIDE_CHANNEL_PORT": reserve_port(HOST, 0)}
        serve = ROOT / "scripts/vllm_cpu/serve.sh"
        with (self._folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                ["bash", "-c", _UNTIL_STDIN_ENDS, serve, model, *as_flags(**flags)],
                stdin=subprocess.PIPE,
                env=os.environ | {name: str(value) for name, value in (own | (env or {})).items()},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait_ready(self):
        def ready():
            assert self._process.poll() is None, self.log()[-4000:]
            with suppress(OSError):
                return "Application startup complete" in self.log() and self.fetch("/health") == b""

        wait_until(ready, "vLLM to start", 900)
        return self

    def close(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._process.stdin.close()

    def log(self) -> str:
        return (self._folder / "log").read_text(errors="replace")

    def set_step_s(self, step_s):
        """Adds this time to each step."""
        (new := self._folder / "step_s.new").write_text(str(step_s))
        new.replace(self._folder / "step_s")

    def steps(self) -> list[dict[str, int]]:
        """For each step so far, the tokens that it computed for each of vLLM's request ids."""
        *lines, _unfinished = (self._folder / "steps").read_text().split("\n")
        return [json.loads(line) for line in lines]

    def freeze(self):
        """Stops its engine core. The API server goes on answering."""
        os.kill(self._engine_core(), signal.SIGSTOP)

    def thaw(self):
        os.kill(self._engine_core(), signal.SIGCONT)

    def fetch(self, path, body=None) -> bytes:
        """With no Baton in the way."""
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request, timeout=120) as response:
            return response.read()

    def ask(self, path, body=None):
        return json.loads(self.fetch(path, body))

    def metric(self, name, **labels) -> float:
        families = text_string_to_metric_families(self.fetch("/metrics").decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def _engine_core(self) -> int:
        pid = int(self.log().partition("(EngineCore pid=")[2].partition(")")[0])
        assert os.getpgid(pid) == self._process.pid
        return pid
