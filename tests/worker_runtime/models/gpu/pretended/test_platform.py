"""Start-up and steps, in the test's process. No child has checked the paths first."""

import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from decode_worker.settings import DecodeSettings
from prefill_worker.settings import PrefillSettings
from tests.support.models import tiny_gpu
from tests.support.models.backends import GREEDY, generate, load, logits, pair_makers, settings_for
from tests.support.pretended_cuda import driver, graphs, streams
from worker_runtime import models
from worker_runtime.backend import LoadError, Sampling, Slice
from worker_runtime.models.checks.verdict import CheckError, Outcome
from worker_runtime.models.gpu import platform
from worker_runtime.models.gpu.runner import GpuRunner

PROMPT = list(range(3, 43))
# Chunks, of which the last has a far context, and then a decode.
STEPS = [[Slice(PROMPT[a : a + 8], a, [5, 2, 9], GREEDY)] for a in (0, 8, 16)]
STEPS += [[Slice([7], 24, [5, 2, 9], GREEDY)]]
CHECK = platform.GpuPlatform.check


@pytest.fixture(autouse=True)
def unchecked(monkeypatch, caplog):
    monkeypatch.setattr(platform.GpuPlatform, "check", lambda *arguments: None)
    caplog.set_level(logging.INFO)


@pytest.fixture
def on_gpu(tiny_model):
    return lambda **settings: load(tiny_model, device="cuda", **tiny_gpu.SETTINGS | settings)


@pytest.fixture(scope="module")
def assert_serves(tiny_model):
    on_cpu = load(tiny_model, **tiny_gpu.SETTINGS)
    expected = [logits(on_cpu, step) for step in STEPS]

    def check(backend):
        for step, exact in zip(STEPS, expected, strict=True):
            assert (logits(backend, step) - exact).norm() < 0.03 * exact.norm()

    return check


def test_every_path_is_logged_and_used_and_a_launch_never_waits(on_gpu, assert_serves, caplog):
    backend = on_gpu()
    paths = "triton,graphs,tilings,cudnn,early-launch,thin-products"
    assert all(f"trying fast path {path}" in caplog.text for path in paths.split(","))
    assert f"fast paths in use: {paths},cuda-ipc" in caplog.text
    graphs.replays.clear(), streams.launched.clear()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(assert_serves, backend).result()
    assert len(graphs.replays) == 3
    assert {"_fold", "_thin_product"} <= set(streams.launched)
    assert backend.runner.ops.early

    backend.launch(STEPS[0])()
    waits = streams.thread.waits
    sampling = Sampling(1.0, 5, 0.9, presence_penalty=1, logprobs=2)
    finish = backend.launch([Slice([0], 8, [5], sampling, fed_from=0, history=[1])])
    assert streams.thread.waits == waits + 1  # for the step before last, which has ended
    assert len(finish().logprobs[0].top_token_ids) == 2


@pytest.mark.parametrize("paths", ["none", "triton"])
def test_float32_samples_the_cpus_tokens(on_gpu, tiny_model, paths):
    def answers(backend):
        samplings = [Sampling(2, 30, 0.9, 7), Sampling(1, seed=-3)]
        return generate(backend, [PROMPT[:3], PROMPT[:9]], 3, samplings=samplings)

    assert answers(on_gpu(dtype="float32", fast_paths=paths)) == answers(
        load(tiny_model, **tiny_gpu.SETTINGS)
    )
    assert (bool(streams.launched), graphs.replays) == (paths == "triton", [])


@pytest.mark.parametrize(
    ("place", "fault", "path", "left"),
    [
        ("_swiglu", "error", "triton", "none"),
        ("capture", "wrong", "graphs", "triton,cudnn,thin-products"),
        ("cudnn", "error", "cudnn", "triton,graphs,thin-products"),
        ("_thin_product", "wrong", "thin-products", "triton,graphs,cudnn"),
    ],
)
def test_a_failure_in_the_worker_drops_just_that_path(
    gpu, on_gpu, assert_serves, caplog, place, fault, path, left
):
    gpu.faults = {place: fault}
    assert_serves(on_gpu(fast_paths="graphs,cudnn,thin-products"))
    assert caplog.text.count("serving without") == 1
    assert f"serving without fast path {path} (" in caplog.text
    assert f"fast paths in use: {left}\n" in caplog.text


def test_an_illegal_access_in_the_worker_names_the_path_and_the_flag(gpu, on_gpu):
    gpu.faults = {"cudnn": "illegal"}
    with pytest.raises(LoadError, match=r"cudnn left cuda:0 unusable .*illegal.* auto,-cudnn"):
        on_gpu(fast_paths="cudnn")


def test_a_lack_of_memory_is_not_laid_on_triton(on_gpu, monkeypatch):
    monkeypatch.setattr(GpuRunner, "_warm_up", lambda _: torch.empty(2**31, device="cuda"))
    with pytest.raises(LoadError, match="ran out of memory"):
        on_gpu()


def test_without_ipc_a_pool_is_neither_shared_nor_mapped(gpu, on_gpu, caplog):
    gpu.faults = {"ipc": "error"}
    for paths in ("none", "cuda-ipc"):
        pool = on_gpu(fast_paths=paths).kv
        assert pool.share()["handle"] is None
        with pytest.raises(OSError, match="without fast path cuda-ipc"):
            pool.attach({**pool.share(), "nonce": "another's"})
        pool.close()
    assert caplog.text.count("serving without fast path cuda-ipc (failed") == 1


@pytest.mark.parametrize("paired", [False, True])
def test_a_worker_prepares_only_its_phase_and_still_runs_the_other(
    tiny_model, assert_serves, paired
):
    given = {"model": str(tiny_model), "device": "cuda", "lending": False, **tiny_gpu.SETTINGS}
    roles = [DecodeSettings(**given), PrefillSettings(**given)]
    makers = [partial(models.load, settings, lambda stage: None) for settings in roles]
    for settings, make in zip(
        roles, pair_makers(*roles).values() if paired else makers, strict=True
    ):
        backend = make()
        assert_prepared_for(type(settings), backend)
        assert_serves(backend)


def assert_prepared_for(role, backend):
    runner, ops = backend.runner, backend.runner.ops
    for_decodes = [ops.decode.stages == 5, ops.early, ops.products, runner.graphs]
    for_chunks = [ops.chunk.stages == 5, ops.dense.rows]
    assert set(map(bool, for_decodes)) == {role is DecodeSettings}
    assert set(map(bool, for_chunks)) == {role is PrefillSettings}
    assert not any(graph.room.chunk_parts for graph in runner.graphs)


@pytest.mark.parametrize(
    ("paths", "faults", "sms", "targets"),
    [
        ("graphs,green-contexts", {}, [8, 16], []),
        ("graphs,cublas-sm-target", {}, [8, 16], [8, 16]),
        ("graphs,cublas-sm-target", {"cublas": "error"}, [8, 16], []),
        ("graphs,cublas-sm-target", {"green": "wrong"}, [24, 24], []),
    ],
)
def test_each_of_a_pair_keeps_to_its_sms(
    gpu, tiny_model, assert_serves, paths, faults, sms, targets
):
    gpu.faults, gpu.sms = faults, 24
    settings = settings_for(tiny_model, device="cuda", fast_paths=paths, **tiny_gpu.SETTINGS)
    makers = pair_makers(settings, settings)
    with ThreadPoolExecutor(1) as decode, ThreadPoolExecutor(1) as prefill:
        for thread, role, own in zip((decode, prefill), makers, sms, strict=True):
            backend = thread.submit(makers[role]).result()
            graphs.replays.clear()
            thread.submit(assert_serves, backend).result()
            assert set(graphs.replays) == {own}
    assert sorted(driver.sm_targets.values()) == targets


@pytest.fixture
def child_fares(monkeypatch):
    def plant(outcome):
        def call(*arguments):
            raise CheckError(outcome, "planted")

        monkeypatch.setattr(platform.GpuPlatform, "check", CHECK)
        monkeypatch.setattr(platform.Child, "call", call)

    return plant


def test_kernels_are_checked_in_the_worker_if_no_child_can_use_the_gpu(
    gpu, on_gpu, assert_serves, child_fares, caplog
):
    child_fares(Outcome.FAILED)
    gpu.faults = {"_add_norm": "wrong"}
    assert_serves(on_gpu(fast_paths="graphs"))
    assert "serving without fast path triton (wrong: the norm kernel" in caplog.text


def test_a_gpu_on_which_plain_torch_hangs_is_refused_unless_nothing_is_checked(on_gpu, child_fares):
    child_fares(Outcome.HUNG)
    with pytest.raises(LoadError, match=r"plain torch does not work on cuda:0 \(hung"):
        on_gpu()
    assert on_gpu(fast_paths="none").overlaps is False


@pytest.mark.parametrize(
    ("faults", "checked", "verdict"),
    [
        ({}, True, None),
        ({"_attend_part": "wrong"}, True, "wrong: attention of decodes"),
        ({"_attend_part": "error"}, False, "failed: RuntimeError: planted"),
    ],
)
def test_a_model_in_transformers_code_also_serves_without_kernels_that_fail(
    gpu, tmp_path, child_fares, caplog, faults, checked, verdict
):
    if checked:
        child_fares(Outcome.FAILED)
    gpu.faults = faults
    model = tiny_gpu.write_config(
        tmp_path, model_type="gemma2", sliding_window=4, num_hidden_layers=1
    )

    def answer(**settings):
        backend = load(model, dtype="float32", fast_paths="graphs", **tiny_gpu.SETTINGS | settings)
        return generate(backend, [PROMPT[:9]], 2, samplings=[Sampling(1.0)])

    assert answer(device="cuda") == answer(device="cpu")
    assert caplog.text.count("serving without") == bool(verdict)
    assert not verdict or f"serving without fast path triton ({verdict}" in caplog.text


def test_masks_follow_a_graph_from_another_thread_and_the_launch_does_not_wait(on_gpu):
    backend = on_gpu()
    only_nine = (1 << 9).to_bytes(-(-backend.card.vocab_size // 8), "little")
    backend.launch(STEPS[0])()
    graphs.replays.clear()
    waits, sampling = streams.thread.waits, Sampling(1.0, 5, 0.9, min_p=0.1)
    finish = backend.launch([Slice([0], 8, [5], sampling, fed_from=0)], lambda: {0: only_nine})
    assert (len(graphs.replays), streams.thread.waits) == (1, waits + 1)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(finish).result().token_ids == [9]
