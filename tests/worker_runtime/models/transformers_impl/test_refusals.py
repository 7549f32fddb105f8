"""What cannot be served exactly is refused at start-up, by name."""

import os
import shutil

import pytest
import torch
import transformers
from transformers.models.mistral import modeling_mistral

from tests.support.models.architectures import write_small
from tests.support.models.backends import assert_refused, load
from tests.support.models.checkpoints import edit, edit_weights, write_checkpoint
from worker_runtime.models.plain import attention

NORM = "model.norm.weight"
slow = pytest.mark.slow


@pytest.fixture
def mistral(tiny, tmp_path):
    return shutil.copytree(tiny("mistral"), tmp_path / "model")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "acme"}, "acme cannot be served: transformers .* has no model_type 'acme'"),
        ({"hidden_size": 8}, "has no model_type None"),
        ({"model_type": "acme", "auto_map": {"AutoConfig": "acme.Config"}}, "remote code"),
        (
            {"model_type": "llama", "architectures": ["Acme"], "auto_map": {"AutoModel": "a.Acme"}},
            "Acme cannot be served: .*remote code",
        ),
        ({"model_type": "gemma3", "text_config": {"quantization_config": "fp8"}}, "quantization"),
        ({"model_type": "t5"}, "encoder-decoder"),
        ({"model_type": "vit"}, "does not generate text"),
        ({"model_type": "bloom"}, "does not use transformers' attention interface.*ALiBi"),
        ({"model_type": "mistral", "hidden_size": "48"}, "hidden_size"),
        ({"model_type": "mistral", "num_hidden_layers": 2**30}, "may have 4096 layers"),
        ({"model_type": "mistral", "vocab_size": 2**30}, "the model needs .* GiB and cpu has"),
        pytest.param({"model_type": "mamba"}, "recurrent", marks=slow),
        pytest.param({"model_type": "qwen3_next"}, "linear_attention layers", marks=slow),
        pytest.param({"model_type": "llama4_text"}, "chunked_attention layers", marks=slow),
    ],
    ids=str,
)
def test_from_the_config_alone(tmp_path, config, message):
    (tmp_path / "config.json").write_text("{}")
    edit(tmp_path / "config.json", **config)
    assert_refused(tmp_path, message)


@slow
@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("bert", {}, "bidirectional"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("doge", {}, "a mask or bias of its own"),
        ("bart", {}, "the sequence's length"),
    ],
)
def test_from_a_trace(tmp_path, model_type, changes, message):
    edit(write_small(tmp_path, model_type) / "config.json", **changes)
    assert_refused(tmp_path, message)


@slow
def test_a_scale_that_follows_the_caches_length_far_into_the_context(tmp_path):
    full = {"layer_types": ["full_attention"] * 4, "attention_chunk_size": 2**30}
    edit(write_small(tmp_path, "llama4_text") / "config.json", **full)
    assert_refused(tmp_path, "the sequence's length")


def change_inputs(monkeypatch, module_class, change):
    """Makes Mistral's code unusual. `change` takes and returns a module's inputs."""
    forward = module_class.forward

    def changed(self, *args, **kwargs):
        args, kwargs = change(args, kwargs)
        return forward(self, *args, **kwargs)

    monkeypatch.setattr(module_class, "forward", changed)


def test_an_attention_argument_that_baton_lacks(mistral, monkeypatch):
    change_inputs(monkeypatch, modeling_mistral.MistralAttention, lambda a, k: (a, k | {"topk": 3}))
    assert_refused(mistral, "MistralForCausalLM cannot be served: its attention takes topk")


def test_tokens_that_meet_outside_attention(mistral, monkeypatch):
    change_inputs(monkeypatch, modeling_mistral.MistralMLP, lambda a, k: ([a[0].cumsum(1)], k))
    assert_refused(mistral, "a token depends on other tokens")


def test_a_chunked_mask_that_the_config_does_not_name(mistral, monkeypatch):
    edit(mistral / "config.json", attention_chunk_size=1024)
    chunked = transformers.masking_utils.create_chunked_causal_mask
    monkeypatch.setattr(modeling_mistral, "create_sliding_window_causal_mask", chunked)
    assert_refused(mistral, "its mask is chunked")


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=slow)])
def test_logits_that_differ_from_eager_attentions(mistral, monkeypatch, dtype):
    make_groups = attention.make_groups
    monkeypatch.setattr(attention, "make_groups", lambda batch, pool, _: make_groups(batch, pool))
    assert_refused(mistral, "logits differ from those of transformers' eager", dtype=dtype)


@slow
def test_positions_that_the_model_counts_in_its_own_way(tmp_path):
    edit(write_small(tmp_path, "roberta") / "config.json", is_decoder=True, pad_token_id=1)
    assert_refused(tmp_path, "logits differ")


@slow
def test_a_number_type_that_overflows(mistral):
    edit_weights(mistral, lambda tensors: tensors[NORM].fill_(1e6))
    assert_refused(mistral, "not finite in torch.float16: try another --dtype", dtype="float16")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(NORM), f"lacks {NORM}"),
        (lambda tensors: tensors.update({NORM: torch.ones(3)}), r"\(3,\), but config.json says"),
        (lambda tensors: tensors.update({NORM: tensors[NORM].char()}), "torch.int8, and quant"),
    ],
)
def test_weights_that_do_not_match(mistral, change, message):
    edit_weights(mistral, change)
    assert_refused(mistral, message)


@slow
def test_no_code_or_pickle_in_a_checkpoint_runs(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = write_checkpoint(tmp_path / "model", "qwen3_moe")
    (folder / "custom_generate").mkdir()
    for name in ("custom.py", "custom_generate/generate.py"):
        (folder / name).write_text(f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
    torch.save(MakesFolder(), folder / "pytorch_model.bin")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    kernels = {"attn_implementation": "acme/attention", "experts_implementation": "acme/experts"}
    edit(folder / "config.json", auto_map=auto_map, **kernels)
    assert type(load(folder).model.module) is transformers.Qwen3MoeForCausalLM
    (folder / "model.safetensors").unlink()
    assert_refused(folder, "weights must be safetensors files")
    edit(folder / "config.json", transformers_weights="pytorch_model.bin")
    assert_refused(folder, "is not a whole safetensors file")
    assert not (tmp_path / "ran").exists()
