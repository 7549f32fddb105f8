"""vLLM's CPU platform, for the wheel that was built for GPUs and so has no kernels for a CPU."""

import os

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class TorchPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """`torch_worker` has them."""

    @classmethod
    def get_cpu_architecture(cls):
        """For an architecture that it knows, vLLM wants Triton or vector instructions."""
        return CpuArchEnum.OTHER

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """Keeps the scheduler and the single engine process that one GPU would have."""
        parallel, scheduler = vllm_config.parallel_config, vllm_config.scheduler_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "torch_worker.TorchWorker"
        kept = parallel.distributed_executor_backend, scheduler.async_scheduling
        super().check_and_update_config(vllm_config)
        parallel.distributed_executor_backend, scheduler.async_scheduling = kept
        # A spawned engine would spend as long on imports as the API server did.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
