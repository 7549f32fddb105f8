"""Two backends over one copy of the weights, each with its own pool and its own part of a GPU."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from worker_runtime.backend import Backend
from worker_runtime.models import loader
from worker_runtime.models.devices import choose_device, choose_platform
from worker_runtime.models.gpu.platform import GpuPlatform
from worker_runtime.models.torch_backend import Platform
from worker_runtime.pair_settings import PairSettings
from worker_runtime.settings import ModelSettings


def load_shared(
    roles: Mapping[str, ModelSettings], pair: PairSettings, progress: loader.Progress
) -> dict[str, Callable[[], Backend]]:
    settings = roles["decode"]
    device = choose_device(settings.device)
    with loader.explaining_failures(settings, device):
        platforms: Sequence[Platform]
        if device.type == "cpu":
            progress("there is no GPU to split, so both workers share the CPU")
            platforms = [choose_platform(settings, device)] * 2
        else:
            platforms = GpuPlatform.split(settings, roles["prefill"], device, pair.decode_sms)
        loaded = loader.load_model(settings, platforms, progress)

    def assemble(platform: Platform, blocks: int) -> Backend:
        with loader.explaining_failures(settings, device):
            return loader.assemble(settings, platform, loaded._replace(blocks=blocks), progress)

    prefill_blocks = loaded.blocks
    if settings.kv_tokens is None:
        prefill_blocks = max(1, int(2 * loaded.blocks * pair.prefill_kv_share))
    decode, prefill = platforms
    return {
        "decode": partial(assemble, decode, 2 * loaded.blocks - prefill_blocks),
        "prefill": partial(assemble, prefill, prefill_blocks),
    }
