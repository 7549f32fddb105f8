"""Real `baton` processes on free loopback ports.

    with Cluster(tmp_path, lending=False) as cluster:       # keywords are the scheduler's flags
        cluster.add("prefill")                              # prefill-0, with the toy model
        decode = cluster.add("decode", max_sequences=2)     # decode-0
        cluster.wait_ready()
        stream = cluster.client.generate("hello", max_tokens=8)
        decode.kill()
        decode.start()

Each part logs to FOLDER/NAME.log. None outlives the block, or this process.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from baton.client import BatonError, Client
from baton_cli.local.machine import reserve_port

BATON = (sys.executable, "-m", "baton_cli")
HOST = "127.0.0.1"


def wait_until(condition, what="a condition", timeout_s=60):
    """Returns the first true value of `condition()`."""
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline_s:
            raise TimeoutError(f"waited {timeout_s} s for {what}")
        time.sleep(0.01)
    return value


def as_flags(**settings) -> list[str]:
    flags = []
    for name, value in settings.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        elif value is not None:
            flags.append(f"--{name}={value}")
    return flags


def run_baton(*arguments, env=None, input="", timeout_s=120) -> subprocess.CompletedProcess:
    """Runs a command to its end. `env` adds to the environment."""
    return subprocess.run(
        [*BATON, *map(str, arguments)],
        env=os.environ | (env or {}),
        input=input,
        capture_output=True,
        text=isinstance(input, str),
        timeout=timeout_s,
    )


def read_tokens(stream, count) -> list[int]:
    """Reads at least `count` more tokens of a stream, and leaves it open."""
    token_ids = []
    while len(token_ids) < count:
        piece = stream.read()
        assert piece is not None, f"the answer ended after {len(token_ids)} of {count} tokens"
        token_ids += piece.token_ids
    return token_ids


class Part:
    """One process, which can be started again with the same flags."""

    def __init__(self, name, arguments, folder, env=None):
        self.name = name
        self._arguments = arguments
        # A benchmark's gateway would leave its database in the user's data folder.
        self._env = {"XDG_DATA_HOME": os.path.abspath(folder), **os.environ, **(env or {})}
        self._log_path = Path(folder) / f"{name}.log"
        self.start()

    def start(self):
        with self._log_path.open("ab") as log:
            self.process = subprocess.Popen(
                [*BATON, *self._arguments],
                env=self._env,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        self.expected_alive = True

    def log(self) -> str:
        return self._log_path.read_text(errors="replace")

    def wait(self, timeout_s=60) -> int:
        self.expected_alive = False
        status = self.process.wait(timeout_s)
        self.process.stdin.close()
        return status

    def kill(self):
        self.process.kill()
        self.wait()

    def stop(self) -> int:
        """Sends SIGTERM, and returns the exit status."""
        self.process.terminate()
        return self.wait()

    def restart(self):
        self.kill()
        self.start()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)


class Cluster:
    """A scheduler, a client of it, and the workers that are added. `env` goes to every part."""

    def __init__(self, folder, *, env=None, **flags):
        self._folder, self._env = folder, env
        port, http_port = reserve_port(HOST, 0), reserve_port(HOST, 0)
        self.address, self.http_url = f"{HOST}:{port}", f"http://{HOST}:{http_port}"
        self.workers: dict[str, Part] = {}
        self.gateways: list[Part] = []
        self.client = Client(self.address)
        self._ports = {"port": port, "http_port": http_port}
        self.scheduler = self._start_scheduler(flags)

    def replace_scheduler(self, **flags):
        """Kills the scheduler and starts one with other flags. The workers then join it."""
        self.scheduler.kill()
        self.scheduler = self._start_scheduler(flags)

    def add(self, role, name=None, *, model="toy", **flags) -> Part:
        name = name or f"{role}-{sum(known.startswith(role) for known in self.workers)}"
        flags = {"threads": 1, "device": "cpu"} | flags | {"name": name}
        self.workers[name] = self._start(name, role, flags, model=model, scheduler=self.address)
        return self.workers[name]

    def add_gateway(self, **flags) -> Part:
        """Starts `baton gateway`, whose `url` is ready once the cluster is."""
        port = reserve_port(HOST, 0)
        name = f"gateway-{len(self.gateways)}"
        flags = {"scheduler": self.address} | flags
        gateway = self._start(name, "gateway", flags, http_port=port)
        gateway.url = f"http://{HOST}:{port}"
        self.gateways.append(gateway)
        wait_until(lambda: "serving" in gateway.log() or gateway.process.poll(), "the gateway")
        assert gateway.process.poll() is None, gateway.log()
        return gateway

    def add_pair(self, **flags) -> tuple[Part, Part]:
        return self.add("prefill", **flags), self.add("decode", **flags)

    def serving(self) -> bool:
        """Whether every worker that should be running has joined. Fails if a part has died."""
        for part in (self.scheduler, *self.workers.values()):
            died = part.expected_alive and part.process.poll() is not None
            assert not died, f"{part.name} exited:\n{part.log()}"
        try:
            names = {w.name for model in self.client.cluster().models for w in model.workers}
        except BatonError:
            return False
        return names >= {name for name, part in self.workers.items() if part.expected_alive}

    def wait_ready(self, timeout_s=150):
        wait_until(self.serving, "the workers to join", timeout_s)

    def state(self, model=None):
        """The ModelState of the named model, or of the only one."""
        (state,) = (m for m in self.client.cluster(1000).models if model in (None, m.name))
        return state

    def requests(self, model=None) -> dict:
        """The RequestState of each live request, by id."""
        return {request.request_id: request for request in self.state(model).requests}

    def wait_idle(self, model=None):
        """Waits until no request is live and every block and slot has come back."""

        def idle():
            state = self.state(model)
            held = any(worker.kv_blocks_used or worker.sequences for worker in state.workers)
            return not (held or state.running or state.waiting)

        wait_until(idle, "the cluster to be idle")

    def close(self):
        self.client.close()
        for part in (*self.gateways, *self.workers.values(), self.scheduler):
            part.kill()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.close()
        if failure:
            for part in (self.scheduler, *self.workers.values(), *self.gateways):
                print(f"--- {part.name}\n{part.log()[-4000:]}")

    def _start_scheduler(self, flags):
        # On a loaded machine a healthy worker can be silent for longer than the default.
        flags = {"worker_timeout_s": 30, "stall_timeout_s": 60} | flags
        return self._start("scheduler", "scheduler", flags, **self._ports)

    def _start(self, name, command, flags, **more):
        arguments = [command, *as_flags(exit_with_stdin=True, **more, **flags)]
        return Part(name, arguments, self._folder, self._env)
