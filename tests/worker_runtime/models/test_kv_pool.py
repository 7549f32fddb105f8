import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from tests.support.models.backends import GREEDY, load, step
from tests.support.models.checkpoints import random_prompt, reference_answer
from worker_runtime.backend import Slice
from worker_runtime.models import kv_pool

ON_EACH_DEVICE = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
PROMPT = random_prompt(40)
PATHS = "cuda-ipc,packed-weights"  # a pool needs no kernels, which take long to compile
PREFILL_WORKER = """
import json, sys
from tests.support.models.backends import GREEDY, Slice, load, step
settings = {"dtype": "float32", "kv_tokens": 160, "fast_paths": sys.argv[4]}
backend = load(sys.argv[1], device=sys.argv[2], **settings)
[token] = step(backend, [Slice(json.loads(sys.argv[3]), 0, [7, 2, 9], GREEDY)])
slow = ("worker_runtime.kernels", "transformers.modeling_utils")
imported = [name for name in slow if name in sys.modules]
print(json.dumps([token, dict(backend.kv.share()), backend.card.weights, imported]), flush=True)
sys.stdin.read()
"""


@contextmanager
def prefill_worker(root, model, device):
    command = [sys.executable, "-c", PREFILL_WORKER, str(model), device, json.dumps(PROMPT), PATHS]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=root, stdin=pipe, stdout=pipe) as process:
        yield process, json.loads(process.stdout.readline())


@ON_EACH_DEVICE
def test_another_process_goes_on_from_shared_kv(checkpoints, pytestconfig, device):
    model = checkpoints["llama"]
    backend = load(model, device=device, dtype="float32", fast_paths=PATHS)
    with prefill_worker(pytestconfig.rootpath, model, device) as (process, said):
        first, shared, weights, imported = said
        peer = backend.kv.attach(shared)
        backend.kv.scatter(peer.gather([7, 2, 9]), [30, 31, 4])
        peer.close()
        process.kill()
    [second] = step(backend, [Slice([first], 40, [30, 31, 4], GREEDY)])
    assert [first, second] == reference_answer(model, PROMPT, 2)
    assert weights == backend.card.weights
    assert imported == []
    with pytest.raises(OSError):
        backend.kv.attach(shared)


@ON_EACH_DEVICE
@pytest.mark.parametrize("route", ["direct", "host", "bytes"])
def test_buffers_are_private_copies_and_none_skips_a_block(checkpoints, device, route):
    pool = load(
        checkpoints["qwen3"], device=device, dtype="bfloat16", block_tokens=3, fast_paths=PATHS
    ).kv
    before = pool.cache.normal_().cpu().clone()
    buffer = pool.gather([5, 1, 8])
    if route == "host":
        buffer = pool.to_host(buffer)
        assert buffer.is_cpu
        assert device == "cpu" or buffer.is_pinned()
    elif route == "bytes":
        received = pool.new_buffer(3, on_host=True)
        pool.bytes_of(received)[:] = pool.bytes_of(pool.to_host(buffer))
        buffer = pool.to_device(received)
    expected = pool.cache.zero_().cpu().clone()
    pool.scatter(buffer, [0, None, 2])
    expected[:, [0, 2]] = before[:, [5, 8]]
    assert torch.equal(pool.cache.cpu(), expected)


def test_a_buffers_bytes_can_be_cut_between_blocks(checkpoints):
    pool = load(checkpoints["qwen2"]).kv
    pool.cache.normal_()
    data = pool.bytes_of(pool.gather([4, 6]))
    assert len(data) == 2 * pool.block_bytes == 2 * (2 * 16 * 2 * 2 * 12 * 4)
    assert data[pool.block_bytes :] == pool.bytes_of(pool.gather([6]))
    assert pool.bytes_of(pool.gather([])) == b""


def test_copies_that_do_not_fit_are_refused(checkpoints):
    pool = load(checkpoints["qwen2"]).kv
    for block in (-1, pool.blocks):
        with pytest.raises(IndexError, match="pool of 64"):
            pool.gather([block])
    with pytest.raises(ValueError, match="cannot fill 2"):
        pool.scatter(pool.gather([0]), [1, 2])


def test_attach_refuses_what_is_not_the_peers_pool(checkpoints, tmp_path):
    pool, other = load(checkpoints["qwen2"]).kv, load(checkpoints["qwen2"]).kv
    shared = other.share()
    assert pool.attach(shared).cache.data_ptr() == other.cache.data_ptr()
    kv_pool._in_this_process.clear()
    assert pool.attach(shared).blocks == 64
    with open(tmp_path / "file", "wb") as file:
        for wrong, message in [
            ({**shared, "handle": pool.share()["handle"]}, "not the peer's"),
            ({**shared, "handle": {"pid": os.getpid(), "fd": file.fileno()}}, "not a KV pool"),
            ({**shared, "handle": {"pid": "self", "fd": 0}}, "cannot map"),
            (load(checkpoints["qwen2"], block_tokens=8).kv.share(), "layout"),
            ({}, "cannot map"),
        ]:
            with pytest.raises(OSError, match=message):
                pool.attach(wrong)


def test_a_pool_takes_pages_as_it_is_used_and_returns_them_on_close(checkpoints):
    pool = load(checkpoints["qwen2"], kv_tokens=500_000).kv
    file = Path(f"/proc/self/fd/{pool.share()['handle']['fd']}")
    status = file.stat()
    assert status.st_blocks * 512 < status.st_size / 20
    pool.close()
    pool.close()
    assert not file.exists()
