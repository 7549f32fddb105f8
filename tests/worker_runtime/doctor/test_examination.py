import json
import re

import pytest

from tests.support.cluster import as_flags, run_baton
from tests.support.models import tiny_gpu
from worker_runtime.fast_paths import FastPath

pytestmark = [pytest.mark.slow, pytest.mark.pretended_gpu, pytest.mark.timeout(900)]


def doctor(env=None, **flags):
    return run_baton("doctor", *as_flags(**flags), env=env, timeout_s=800)


def rows(report):
    return dict(re.findall(r"^(\S.*?)  +(.*)$", report, re.MULTILINE))


def test_a_cpu_can_serve_and_a_gpu_with_an_old_driver_is_explained(pretended_gpu):
    done = doctor(pretended_gpu(driver_cuda=12040))
    report = rows(done.stdout)
    assert done.returncode == 0
    assert report.keys() > {"python", "torch", "triton", "C compiler", *FastPath}
    assert "CUDA 12.4, GPUs: 1" in report["NVIDIA driver"]
    assert report["device"].startswith("cpu")
    assert report["graphs"] == "not applicable: it is for a GPU"
    assert re.match("ok: within|not applicable: .* x86", report["packed-weights"])
    assert "the NVIDIA driver is too old" in report["note"]
    assert done.stdout.endswith("This machine can serve, with --fast-paths auto\n")


def test_it_names_a_crash_and_loads_the_model_without_that_path(pretended_gpu, tiny_model):
    env = pretended_gpu(faults={"capture": "crash"})
    done = doctor(env, model=tiny_model, fast_paths="graphs", json=True, **tiny_gpu.SETTINGS)
    report = json.loads(done.stdout)
    assert (done.returncode, report["serves"]) == (0, True)
    assert report["device"].startswith("cuda:0 (Pretended GPU, compute capability 9.0")
    outcomes = {path: verdict["outcome"] for path, verdict in report["fast_paths"].items()}
    assert [outcomes[path] for path in FastPath][:3] == ["ok", "crashed", "left out"]
    assert report["fast_paths"]["graphs"]["detail"] == "Segmentation fault while capturing graphs"
    assert report["fast_paths_flag"] == "graphs,-graphs"
    assert report["model"]["detail"] == "it loads, with KV for 256 tokens and a context of 80"


def test_a_model_that_does_not_fit_fails_with_the_sizes(pretended_gpu, tiny_model):
    done = doctor(pretended_gpu(memory_gib=0.5), model=tiny_model, fast_paths="none")
    assert done.returncode == 1
    assert re.search(r"the model needs 1.\d+ GiB and cuda:0 has 0.50", rows(done.stdout)["model"])
    assert done.stdout.endswith("This machine can serve, but not that model.\n")


def test_a_missing_model_and_a_missing_device_are_both_named(tmp_path):
    done = doctor(model=tmp_path, device="cuda:99")
    assert done.returncode == 1
    assert "has no config.json" in rows(done.stdout)["model"]
    assert "--device cuda:99" in rows(done.stdout)["plain torch"]


@pytest.mark.parametrize(("model", "status"), [(None, 0), ("toy", 0), ("a/real-one", 1)])
def test_with_no_torch_the_toy_model_still_serves(pretended_gpu, model, status):
    done = doctor(pretended_gpu(missing=["torch"], gpus=0) | {"CC": "no-such-cc"}, model=model)
    assert done.returncode == status
    assert "install baton-scheduler[worker]" in rows(done.stdout)["plain torch"]
    assert rows(done.stdout)["C compiler"] == "none, and Triton needs one"
    assert "The toy model still serves" in done.stdout
