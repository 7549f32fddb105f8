"""The jobs that run transformers: its throughput, and Baton's logits against its own.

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

from benchmarks.gpu.job import Job
from worker_runtime import models
from worker_runtime.backend import Sampling, Slice
from worker_runtime.models.checkpoint.weights import RandomWeights
from worker_runtime.settings import ModelSettings

# A plain chunk, one with a far context, one that fits a graph, and then decodes.
STEP_TOKENS = (2048, 2000, 100, *[1] * 16)


def reference_model(job: Job) -> transformers.PreTrainedModel:
    device = torch.device(job.device)
    with device:
        config = transformers.AutoConfig.for_model(**job.config())
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    weights = RandomWeights(device, torch.bfloat16)
    for name, parameter in model.named_parameters():
        parameter.data = weights.read(name, *parameter.shape)
    model.generation_config = transformers.GenerationConfig(do_sample=False, pad_token_id=0)
    model.config.eos_token_id = None
    return model.eval()


@torch.no_grad()
def generate(job: Job) -> None:
    """cuDNN's attention may build a plan for each new length, which would flatter Baton."""
    model, best = reference_model(job), 0.0
    print(f"transformers {transformers.__version__}, torch {torch.__version__}")
    for word, enabled in (("off", False), ("on", True)):
        torch.backends.cuda.enable_cudnn_sdp(enabled)
        rate = tokens_per_s(model, job)
        best = max(best, rate)
        job.record(**{f"cudnn_{word}": rate}, tokens_per_s=best)


def tokens_per_s(model: transformers.PreTrainedModel, job: Job) -> float:
    for new_tokens in (2, job.output_tokens):  # the first warms up
        ids = torch.tensor(job.prompts(model.config.vocab_size), device=model.device)
        began_s = time.perf_counter()
        out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens)
        answers = out[:, ids.shape[1] :].cpu()
    return answers.numel() / (time.perf_counter() - began_s)


@torch.no_grad()
def logits(job: Job) -> None:
    model = reference_model(job)
    ends = list(itertools.accumulate(map(job.size, STEP_TOKENS)))
    ids = torch.randint(model.config.vocab_size, [ends[-1]]).tolist()
    theirs = reference_logits(model, ids, ends)
    exact = reference_logits(model.float(), ids, ends)
    del model
    gc.collect()
    torch.cuda.empty_cache()
    job.record(transformers_error=(their_error := worst_error(theirs, exact)))
    job.record(error=(error := worst_error(baton_logits(job, ids, ends), exact)))
    if not error <= 2 * their_error:
        sys.exit(f"the logits' error is {error:.4f}, and transformers' only {their_error:.4f}")


def worst_error(rounded: Tensor, exact: Tensor) -> float:
    return float(((rounded - exact).norm(dim=1) / exact.norm(dim=1)).max())


def reference_logits(
    model: transformers.PreTrainedModel, ids: list[int], ends: list[int]
) -> Tensor:
    given, last = (torch.tensor(values, device=model.device) for values in ([ids], ends))
    return model(given, logits_to_keep=last - 1, use_cache=False).logits[0].float().cpu()


def baton_logits(job: Job, ids: list[int], ends: list[int]) -> Tensor:
    sizes = {"kv_tokens": job.size(131_072), "max_sequences": 8}
    backend = models.load(ModelSettings(**job.model_settings() | sizes, dtype="bfloat16"), print)
    table = range(backend.kv.blocks)[::-1]
    steps = (Slice(ids[a:b], a, table, Sampling()) for a, b in itertools.pairwise([0, *ends]))
    return torch.cat([part.float().cpu() for step in steps for _, part in backend.logits([step])])
