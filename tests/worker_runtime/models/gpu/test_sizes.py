import torch

from decode_worker.settings import DecodeSettings
from prefill_worker.settings import PrefillSettings
from worker_runtime.models.checkpoint.config import BUILT_IN, parse_config
from worker_runtime.models.gpu import sizes
from worker_runtime.settings import ModelSettings

LLAMA = parse_config(BUILT_IN["llama3-8b"])


def tokens_spared(settings, graphs=True):
    whole = sizes.working_bytes(ModelSettings(), LLAMA, torch.bfloat16, graphs=True)
    spared = whole - sizes.working_bytes(settings, LLAMA, torch.bfloat16, graphs)
    return spared / (2 * LLAMA.activations_per_token)


def test_a_worker_keeps_no_memory_for_what_it_does_not_prepare():
    assert tokens_spared(ModelSettings(), graphs=False) == 512
    assert tokens_spared(PrefillSettings(lending=False)) == 512
    assert tokens_spared(DecodeSettings(lending=False)) == (2048 - 512) + (512 - 256)


def test_plain_torch_keeps_memory_for_a_copy_of_the_longest_context_that_fits():
    def kept(device_gib, **settings):
        given = ModelSettings(**settings)
        return sizes.plain_working_bytes(given, LLAMA, torch.bfloat16, device_gib << 30)

    one_layer_bytes = (131_072 - 65_536) * 2 * 8 * 128 * 2
    assert kept(80) - kept(80, kv_tokens=65_536) > one_layer_bytes
    assert kept(8) == kept(80, kv_tokens=65_536)  # which take 8 GiB
    assert kept(80) == kept(800) < 5 << 30
