import json
import os
import shutil
import subprocess
import sys

import huggingface_hub.constants
import pytest
import torch

from baton.v1 import worker_pb2
from tests.support.models.backends import assert_refused, generate, load
from tests.support.models.checkpoints import (
    CHAT_TEMPLATE,
    edit,
    edit_weights,
    random_prompt,
    write_checkpoint,
)
from worker_runtime.models.checkpoint.config import BUILT_IN

PROMPTS = [random_prompt(30)]
NORM = "model.norm.weight"


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


def test_the_card_describes_the_model(folder):
    edit(folder / "generation_config.json", eos_token_id=[5, 6], top_k=1)
    backend = load(folder, kv_tokens=100, block_tokens=7)
    card = backend.card
    assert (card.context_tokens, card.vocab_size, card.eos_token_ids) == (4096, 258, (5, 6, 257))
    assert card.sampling_defaults.top_k == 1
    assert card.tokenizer.chat_template == CHAT_TEMPLATE
    assert dict(card.tokenizer.special_tokens) == {"bos_token": "<s>", "eos_token": "</s>"}
    assert backend.kv.blocks == 14


@pytest.mark.parametrize(
    "template", ["T", [{"name": "tools", "template": "U"}, {"name": "default", "template": "T"}]]
)
def test_older_tokenizer_configs_are_understood(folder, template):
    (folder / "chat_template.jinja").unlink()
    changes = {"bos_token": {"content": "<b>"}, "pad_token": None, "add_bos_token": True}
    edit(folder / "tokenizer_config.json", chat_template=template, **changes)
    tokenizer = load(folder).card.tokenizer
    assert tokenizer.chat_template == "T"
    assert dict(tokenizer.special_tokens) == {"bos_token": "<b>", "eos_token": "</s>"}


def test_the_older_rope_spelling_with_a_bom_and_crlf_is_the_same_model(folder):
    before = load(folder).card
    config = json.loads((folder / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load(folder).card == before


def test_shards_load_as_the_same_model(folder, tmp_path):
    sharded = write_checkpoint(tmp_path / "sharded", shard_bytes=100_000)
    shards = sorted(sharded.glob("*.safetensors"))
    assert len(shards) > 2
    assert load(sharded).card.weights == load(folder).card.weights
    assert generate(load(sharded), PROMPTS, 5) == generate(load(folder), PROMPTS, 5)
    shards[1].unlink()
    assert_refused(sharded, f"has no {shards[1].name}")
    edit(sharded / "model.safetensors.index.json", weight_map={NORM: "../model/model.safetensors"})
    assert_refused(sharded, "must name files in its folder")


def test_the_fingerprint_changes_with_one_weight_the_dtype_or_the_rope(folder):
    cards = [load(folder, **s).card for s in ({}, {"dtype": "float16"}, {"random_weights": True})]
    edit_weights(folder, lambda t: t["model.layers.1.mlp.up_proj.weight"][40, 41].add_(1e-6))
    cards.append(load(folder).card)
    edit(folder / "config.json", rope_parameters=None)
    cards.append(load(folder).card)
    assert len({card.weights for card in cards}) == 5


def test_random_weights_need_only_a_config_and_are_seeded(folder, tmp_path):
    shutil.copy(folder / "config.json", tmp_path)
    first, second = load(tmp_path, random_weights=True), load(folder, random_weights=True)
    [answer] = generate(first, PROMPTS, 10)
    assert generate(second, PROMPTS, 10) == [answer]
    assert len(set(answer)) > 5
    assert first.card.tokenizer is None
    assert_refused(tmp_path, "has no model.safetensors.*--random-weights")


def test_the_built_in_shape_needs_no_files_and_speaks_bytes(monkeypatch, hub_cache):
    small = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 300}
    monkeypatch.setitem(BUILT_IN, "llama3-8b", BUILT_IN["llama3-8b"] | small)
    card = load("llama3-8b", random_weights=True).card
    assert (card.tokenizer, card.context_tokens) == (worker_pb2.Tokenizer(), 131072)
    assert_refused("llama3-8b", "pass --random-weights")


def test_offline_a_name_loads_from_the_cache(folder, hub_cache):
    assert_refused("acme/tiny", "not cached and cannot be downloaded")
    commit, repository = "a" * 40, hub_cache / "models--acme--tiny"
    snapshot = shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    assert load("acme/tiny").card == load(folder).card
    (snapshot / "model.safetensors").unlink()
    assert_refused("acme/tiny", "model.safetensors is not cached")


@pytest.mark.parametrize("name", ["/no/such/folder", "./missing", "", "x" * 5000, "~nobody-/m"])
def test_a_name_that_is_no_folder_and_no_model_is_refused(hub_cache, name):
    assert_refused(name, "neither a folder nor a model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClass"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "factor must be a positive number"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization 'awq'"),
        ({"is_causal": False}, "bidirectional"),
        ({"transformers_weights": "../model.safetensors"}, "must name a file in its folder"),
        ({"hidden_size": "72"}, "hidden_size must be a positive"),
        ({"num_key_value_heads": 2}, "9 heads cannot share 2"),
        ({"eos_token_id": "</s>"}, "eos_token_id must be"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"intermediate_size": 80}, r"shape \(88, 72\), but config.json says \(80, 72\)"),
        ({"num_hidden_layers": 2**30}, "the model needs .* GiB and cpu has"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(folder, changes, message):
    edit(folder / "config.json", **changes)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "'GPT2LMHeadModel'"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope type 'yarn'"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope type 'dynamic'"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "from layer to layer"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "from layer to layer"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"sliding_window": 128}, "sliding_window 128"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding window"),
        ({"hidden_act": "gelu"}, "'gelu'"),
    ],
)
def test_batons_own_forward_pass_names_what_it_lacks(folder, changes, message):
    edit(folder / "config.json", **changes)
    assert_refused(folder, f"lacks .*{message}.*--model-impl auto", model_impl="baton")


def test_a_window_that_qwen_does_not_use_is_no_obstacle(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints["qwen2"], tmp_path / "model")
    edit(folder / "config.json", sliding_window=32, use_sliding_window=False, layer_types=None)
    assert load(folder).card == load(checkpoints["qwen2"]).card
    edit(folder / "config.json", use_sliding_window=True)
    assert_refused(folder, "sliding_window 32", model_impl="baton")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("config.json", "config.json is not valid JSON"),
        ("tokenizer.json", "tokenizer.json is not a tokenizer"),
        ("model.safetensors", "model.safetensors is not a whole safetensors file"),
    ],
)
def test_a_truncated_file_is_named(folder, name, message):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    assert_refused(folder, message)


def test_integer_weights_and_an_empty_folder_are_refused(folder, tmp_path):
    edit_weights(folder, lambda tensors: tensors.update({NORM: tensors[NORM].to(torch.int8)}))
    assert_refused(folder, "torch.int8, and quantization is not supported")
    assert_refused(tmp_path, "has no config.json")


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("gpu", "must be auto, cpu"),
        ("cuda:-1", "must be auto"),
        ("cuda:99", "cuda:99 is not there"),
    ],
)
def test_a_bad_device_is_refused(folder, device, message):
    assert_refused(folder, message, device=device)


def test_threads_are_honoured(folder):
    for threads in (3, 1):
        load(folder, threads=threads)
        assert torch.get_num_threads() == threads


def test_without_torch_the_error_names_the_extra():
    script = """
import sys
sys.modules["torch"] = None
from tests.support.models.backends import load
load("any")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "LoadError: a real model needs torch: install baton-scheduler[worker]" in result.stderr


@pytest.mark.slow
def test_the_openmp_runtime_is_told_to_stop_spinning_soon(folder):
    script = "import sys; from tests.support.models.backends import load; load(sys.argv[1])"
    env = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    env["OMP_DISPLAY_ENV"] = "verbose"
    result = subprocess.run([sys.executable, "-c", script, folder], env=env, capture_output=True)
    assert b"GOMP_SPINCOUNT = '10000'" in result.stderr


def test_no_code_or_pickle_in_a_checkpoint_runs(folder, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    expected = generate(load(folder), PROMPTS, 4)
    (folder / "custom.py").write_text(f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
    torch.save(MakesFolder(), folder / "pytorch_model.bin")
    edit(folder / "config.json", auto_map={"AutoModelForCausalLM": "custom.Model"})
    edit(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.Tokenizer", None]})
    assert generate(load(folder), PROMPTS, 4) == expected
    (folder / "model.safetensors").unlink()
    assert_refused(folder, "weights must be safetensors files")
    assert not (tmp_path / "ran").exists()
