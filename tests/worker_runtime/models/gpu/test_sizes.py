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
