"""Real processes on the pretended GPU."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cluster import Cluster
from tests.support.models import tiny_gpu
from tests.support.models.backends import generate, load

pytestmark = [pytest.mark.slow, pytest.mark.pretended_gpu, pytest.mark.timeout(900)]

HERE = Path(__file__).parent
PROMPT = list(range(3, 14))


@pytest.mark.parametrize(
    "names",
    [
        "test_checks.py test_green.py pretended/test_planted_faults.py",
        "-m gpu test_cuda.py ../test_kv_pool.py ../test_launch.py ../test_pair_loader.py",
        "-m gpu ../../host/test_pool.py ../../tiers/test_torch_workers.py",
        "pretended --ignore=pretended/test_planted_faults.py",
        "../transformers_impl/test_gpu.py",
    ],
)
def test_the_tests_that_need_a_gpu_pass(pretended_gpu, names):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "--timeout=800",
        *names.split(),
    ]
    done = subprocess.run(command, cwd=HERE, env=pretended_gpu(), capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr


@pytest.fixture
def serve(tiny_model, tmp_path, pretended_gpu):
    """Has workers answer as the CPU does, and returns their logs."""
    [expected] = generate(load(tiny_model, **tiny_gpu.SETTINGS), [PROMPT], 3)

    def serve(machine, roles=("decode",), **flags):
        flags |= tiny_gpu.SETTINGS | {"device": "auto", "served_model_name": "tiny"}
        with Cluster(tmp_path, env=pretended_gpu(**machine), stall_timeout_s=600) as cluster:
            workers = [cluster.add(role, model=tiny_model, **flags) for role in roles]
            if roles == ("pair",):  # whose workers have other names than its process
                cluster.workers = {f"pair-0-{r}-0": workers[0] for r in ("decode", "prefill")}
            cluster.wait_ready(800)
            stream = cluster.client.generate(PROMPT, max_tokens=3, temperature=0, ignore_eos=True)
            assert [token for piece in stream for token in piece.token_ids] == expected
            assert [worker.stop() for worker in workers] == [0] * len(roles)
            return "".join(worker.log() for worker in workers)

    return serve


def dropped(log):
    return dict(re.findall(r"serving without fast path (\S+) \((.*)\)", log))


def test_a_wrong_kernel_is_named_and_plain_torch_serves(serve):
    log = serve({"faults": {"_swiglu": "wrong"}}, fast_paths="graphs", dtype="float32", mixed=True)
    assert dropped(log) == {
        "triton": "wrong: the SwiGLU kernel: off by 25.0%, where 0.2% is allowed",
        "graphs": "not applicable: it needs triton",
    }
    assert "fast paths in use: none" in log


def test_a_failed_capture_a_hang_a_crash_and_a_bad_access_are_named_and_the_rest_serves(serve):
    faults = {"capture": "wrong", "cudnn": "hang", "early": "crash", "_thin_product": "illegal"}
    flags = {"dtype": "float16", "fast_paths": "-cuda-ipc", "fast_path_timeout_s": 45}
    log = serve({"faults": faults}, mixed=True, **flags)
    said = {
        "graphs": r"failed: .*error during capture \(while capturing graphs\)",
        "cudnn": "hung: no progress for 45 s while checking attention of 8 rows with cuDNN",
        "early-launch": "crashed: Segmentation fault while warming up a runner",
        "thin-products": "failed: .*an illegal memory access",
    }
    assert dropped(log).keys() == said.keys()
    for path, verdict in dropped(log).items():
        assert re.match(said[path], verdict)
        assert log.index(f"checking fast path {path}") < log.index(f"without fast path {path}")
    assert "fast paths in use: triton,tilings\n" in log


def test_two_workers_with_no_triton_hand_kv_over_by_ipc(serve):
    flags = {"dtype": "float32", "kv_transport": "local", "lending": False}
    log = serve({"missing": ["triton"]}, ("prefill", "decode"), **flags)
    assert dropped(log)["triton"] == "not applicable: Triton is not installed"
    assert log.count("fast paths in use: cuda-ipc\n") == 2


def test_a_pair_splits_the_gpu_and_only_its_decode_worker_has_graphs(serve):
    log = serve({}, ("pair",), dtype="float32", fast_paths="graphs,green-contexts", lending=False)
    assert "split the GPU: 8 SMs decode and 8 prefill" in log
    assert sorted(re.findall(r"fast paths in use: (\S+)", log)) == [
        "triton,graphs,green-contexts",
        "triton,green-contexts",
    ]
