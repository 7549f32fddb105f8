"""A part of gpu.py: transformers' throughput, and Baton's logits against its own.

The weights are the same on all sides. The exact logits are transformers' in float32, and Baton's
in bfloat16 must be within twice as far from them as transformers' in bfloat16 are.
"""

import gc
import itertools
import sys
import time

import torch
import transformers
from torch import Tensor

from benchmarks.gpu_load import Load, exit_after
from worker_runtime.backend import LoadError, Sampling, Slice
from worker_runtime.models.checkpoint.config import BUILT_IN
from worker_runtime.models.checkpoint.files import Checkpoint
from worker_runtime.models.checkpoint.weights import RandomWeights
from worker_runtime.models.devices import choose_device
from worker_runtime.models.loader import load_backend
from worker_runtime.settings import ModelSettings

# A plain chunk, one with a far context, one that fits a graph, and then decodes.
STEP_TOKENS = (2048, 2000, 100, *[1] * 16)


def reference_model(load: Load) -> transformers.PreTrainedModel:
    device = choose_device(load.device)
    raw = BUILT_IN.get(load.model) or Checkpoint(load.model, print).config()
    with device:
        config = transformers.AutoConfig.for_model(**raw)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    weights = RandomWeights(device, torch.bfloat16)
    for name, parameter in model.named_parameters():
        parameter.data = weights.read(name, *parameter.shape)
    model.generation_config = transformers.GenerationConfig(do_sample=False, pad_token_id=0)
    model.config.eos_token_id = None
    return model.eval()


def tokens_per_s(model: transformers.PreTrainedModel, load: Load) -> float:
    for new_tokens in (2, load.output_tokens):  # the first warms up
        ids = torch.tensor(load.prompts(model.config.vocab_size), device=model.device)
        began_s = time.perf_counter()
        out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens)
        answers = out[:, ids.shape[1] :].cpu()
    return answers.numel() / (time.perf_counter() - began_s)


def reference_logits(
    model: transformers.PreTrainedModel, ids: list[int], ends: list[int]
) -> Tensor:
    given, last = (torch.tensor(values, device=model.device) for values in ([ids], ends))
    return model(given, logits_to_keep=last - 1, use_cache=False).logits[0].float().cpu()


def baton_logits(load: Load, ids: list[int], ends: list[int]) -> Tensor:
    settings = ModelSettings(
        model=load.model,
        random_weights=True,
        device=load.device,
        dtype="bfloat16",
        kv_tokens=131072 // load.shrink,
        max_sequences=8,
    )
    backend = load_backend(settings, lambda stage: print(stage, file=sys.stderr))
    table = range(backend.kv.blocks)[::-1]
    steps = (Slice(ids[a:b], a, table, Sampling()) for a, b in itertools.pairwise([0, *ends]))
    return torch.cat(
        [logits.float().cpu() for step in steps for _, logits in backend.logits([step])]
    )


@torch.no_grad()
def main() -> None:
    load = Load.parse(__doc__)
    model = reference_model(load)
    rate = tokens_per_s(model, load)
    load.record(tokens_per_s=rate)
    print(f"transformers {transformers.__version__}, generate: {rate:.0f} output tokens a second")

    ends = list(itertools.accumulate(map(load.size, STEP_TOKENS)))
    ids = torch.randint(model.config.vocab_size, [ends[-1]]).tolist()
    theirs = reference_logits(model, ids, ends)
    exact = reference_logits(model.float(), ids, ends)
    del model
    gc.collect()
    torch.cuda.empty_cache()
    ours, allowed = (
        float(((logits - exact).norm(dim=1) / exact.norm(dim=1)).max())
        for logits in (baton_logits(load, ids, ends), theirs)
    )
    print(f"worst relative error of {len(ends)} steps' logits in bfloat16: ", end="")
    print(f"Baton {ours:.4f}, transformers {allowed:.4f}")
    if not ours <= 2 * allowed:
        sys.exit("Baton's logits are not within bfloat16's error")


if __name__ == "__main__":
    try:
        main()
    except LoadError as error:
        exit_after(error)
