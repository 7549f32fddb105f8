"""The functions at the top run in the child."""

import logging
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from tests.support.cluster import wait_until
from worker_runtime.models.checks.isolation import Child
from worker_runtime.models.checks.verdict import CheckError

HERE = "tests.worker_runtime.models.checks.test_isolation"
log = logging.getLogger("worker_runtime.planted")

pytestmark = [pytest.mark.slow, pytest.mark.pretended_gpu]


def hang():
    log.warning("waiting beside %d", subprocess.Popen(["sleep", "600"]).pid)
    threading.Event().wait()


def die(how):
    log.info("dying")
    print("ptxas error: planted", flush=True)
    os.kill(os.getpid(), signal.SIGKILL) if how == "signal" else os._exit(3)


def fail():
    raise RuntimeError("at 12:3:") from ValueError("the cause\nand its trace")


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (["die", "signal"], "crashed: Killed while dying; it printed: ptxas error: planted"),
        (["die", "exit"], "crashed: exit status 3 while dying"),
        (["fail"], r"failed: ValueError: the cause \(while starting\)$"),
    ],
)
def test_a_failure_is_named_and_the_next_call_gets_a_new_process(call, said):
    with Child(60) as child:
        first = child.call("os:getpid")
        assert child.call("os:getpid") == first != os.getpid()
        with pytest.raises(CheckError, match=said):
            child.call(f"{HERE}:{call[0]}", *call[1:])
        assert child.call("os:getpid") != first


def test_a_hang_is_named_and_ends_with_all_that_it_started():
    with Child(2) as child:
        with pytest.raises(CheckError, match="hung: no progress for 2 s while waiting beside"):
            child.call(f"{HERE}:hang")
        wait_until(lambda: has_ended(int(child.warnings[0].split()[-1])))


def test_a_child_ends_with_a_parent_that_is_killed():
    script = (
        f"from {Child.__module__} import Child; child = Child(600); "
        "print(child.call('os:getpid'), flush=True); child.call('time:sleep', 600)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        pid = int(parent.stdout.readline())
        parent.kill()
    wait_until(lambda: has_ended(pid))
