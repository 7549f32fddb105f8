"""The jobs that serve from one GPU behind a real scheduler: one mixed worker, or a split pair."""

import asyncio
import contextlib
import re
import tempfile
from collections.abc import Iterator

from baton.client import AsyncClient
from benchmarks.gpu.job import Failures, Job
from benchmarks.gpu.report import UNLENT
from benchmarks.gpu.traffic import Traffic
from tests.support.cluster import Cluster, Part, wait_until


def mixed(job: Job) -> None:
    with serving(job, "decode", {}, mixed=True) as (cluster, worker), Failures() as failures:
        wait_for_workers(cluster, 1)
        asyncio.run(measure(job, cluster, worker, failures))


def split(job: Job, environment: dict[str, str] | None = None) -> None:
    with serving(job, "pair", environment or {}) as (cluster, worker), Failures() as failures:
        wait_for_workers(cluster, 2)
        asyncio.run(measure(job, cluster, worker, failures))
        cluster.replace_scheduler(lending=False)  # which is quicker than loading the pair again
        wait_for_workers(cluster, 2)
        asyncio.run(measure(job, cluster, worker, failures, UNLENT))


def split_with_sm_target(job: Job) -> None:
    """cuBLAS may plan for all of the GPU's SMs, although a green context has only some."""
    others = [] if job.fast_paths == "none" else [job.fast_paths]
    split(job._replace(fast_paths=",".join([*others, "cublas-sm-target"])))


def split_with_connections(job: Job) -> None:
    """With CUDA's 8 queues, the stream that writes pulled KV may wait behind a prefill step."""
    split(job, {"CUDA_DEVICE_MAX_CONNECTIONS": "32"})


@contextlib.contextmanager
def serving(
    job: Job, command: str, environment: dict[str, str], **flags: bool
) -> Iterator[tuple[Cluster, Part]]:
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, env=environment) as cluster:
        worker = cluster.add(command, threads=None, **job.model_settings(), **flags)
        try:
            yield cluster, worker
        finally:
            print(log := worker.log(), end="")  # it names the kernels and the split
            # A worker goes on without a path that fails, and its figures must not hide that.
            if in_use := re.findall(r"fast paths in use: (\S+)", log):
                job.record(fast_paths=in_use[-1])


def wait_for_workers(cluster: Cluster, count: int) -> None:
    def joined() -> bool:
        cluster.serving()  # which fails if a process has died
        models = cluster.client.cluster().models if cluster.client.is_ready() else []
        return sum(len(model.workers) for model in models) == count

    wait_until(joined, "the workers to join", timeout_s=3600)  # the job's own limit comes first


async def measure(
    job: Job, cluster: Cluster, worker: Part, failures: Failures, prefix: str = ""
) -> None:
    def record(**figures: float) -> None:
        job.record(**{prefix + name: value for name, value in figures.items()})

    async with asyncio.TaskGroup() as group:
        watching = group.create_task(watch(worker))
        for scenario in (Traffic.cut_in, Traffic.throughput, Traffic.steady_decode):
            with failures.measuring(prefix + scenario.__name__):
                async with AsyncClient(cluster.address, credit_tokens=0) as client:
                    traffic = Traffic(job, client, cluster.state().vocab_size, record)
                    await scenario(traffic)
            await asyncio.to_thread(cluster.wait_idle)  # closing the client ends its requests
        watching.cancel()


async def watch(worker: Part) -> None:
    """Requests wait for a dead worker to come back, which would take all the time that is left."""
    while worker.process.poll() is None:  # noqa: ASYNC110
        await asyncio.sleep(0.2)
    raise RuntimeError(f"{worker.name} exited with status {worker.process.returncode}")
