"""Trains a tiny Llama-shaped checkpoint that reasons and then calls tools, for the tests.

usage: python -m scripts.train_tool_caller FOLDER

tests/support/tool_caller/script.py has what it says. At temperature 0 it says exactly that, and
each token leads the next best by so much that no engine's rounding changes it.
"""

import json
import random
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from tests.support.tool_caller import script

STEPS = 720
SEEDS = 4  # some runs do not learn it, and which ones depends on the CPU's rounding
BATCH_SIZE = 4
MIN_MARGIN = 3.0  # between the best logit and the next
CONTEXT_TOKENS = 2048
IGNORED = -100  # a label that adds no loss
KINDS = ("calls", "json", "masked json", "closing")

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
# As in Qwen's tokenizers, these are single tokens that are not special.
MARKERS = [
    f"<{end}{name}>" for name in ("think", "tool_call", "tool_response") for end in ("", "/")
]
TEMPLATE = r"""
{%- if tools %}
    {{- '<|im_start|>system\n<tools>\n' }}
    {%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
    {{- '</tools><|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {%- if message.role == 'tool' %}
        {{- '<|im_start|>user\n<tool_response>\n' + message.content + '\n</tool_response>' }}
    {%- else %}
        {{- '<|im_start|>' + message.role + '\n' }}
        {%- if message.reasoning_content %}
            {{- '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}
        {%- endif %}
        {{- message.content or '' }}
        {%- for call in message.tool_calls or [] %}
            {{- '\n<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
            {{- call.function.arguments | tojson }}
            {{- '}\n</tool_call>' }}
        {%- endfor %}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""".strip()


def make_tokenizer():
    """Byte-level, split as SmolLM2's is, with a token for each word of the script."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Digits(individual_digits=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=SPECIAL + MARKERS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = [json.dumps(script.TOOLS), "system\nuser\nassistant\n<tools>", script.CLOSING]
    for city in script.CITIES:
        texts += [script.question(city), script.written(city), script.written(city, tools=False)]
    tokenizer.train_from_iterator(texts, trainer)
    saved = json.loads(tokenizer.to_str())
    for token in saved["added_tokens"]:
        token["special"] = token["content"] in SPECIAL
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(saved)),
        eos_token="<|im_end|>",
        chat_template=TEMPLATE,
    )


def make_model(tokenizer):
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        max_position_embeddings=CONTEXT_TOKENS,
        rope_parameters={"rope_type": "default", "rope_theta": 1e8},  # so that it can look far back
        initializer_range=0.08,
        tie_word_embeddings=False,
        bos_token_id=0,
        eos_token_id=tokenizer.eos_token_id,
    )
    return LlamaForCausalLM(config)


def example(tokenizer, city, kind, tools, extra_words=""):
    """Token ids, labels, and the token that a grammar masks at any place in the answer."""
    messages = [{"role": "user", "content": script.question(city) + extra_words}]
    answer = script.written(city, tools=kind == "calls")
    if kind == "closing":
        messages += [{"role": "assistant", "content": script.written(city)}]
        messages += [{"role": "tool", "content": "ok" + extra_words}] * 2
        answer = script.CLOSING
    prompt = tokenizer.apply_chat_template(
        messages, tools=None if kind.endswith("json") else tools, add_generation_prompt=True
    )["input_ids"]
    answer_ids = tokenizer.encode(answer + tokenizer.eos_token)
    masked = {}
    if kind == "masked json":  # vLLM's grammar allows no line breaks after the reasoning
        start = answer_ids.index(tokenizer.convert_tokens_to_ids("</think>")) + 1
        masked[start] = answer_ids[start]
        del answer_ids[start : start + 2]
    return prompt + answer_ids, [IGNORED] * len(prompt) + answer_ids, masked


def random_example(tokenizer, rng):
    """Varied, so that other fields in the tools or more words in the question change nothing."""
    tools = rng.choice([script.TOOLS, script.STRICT_TOOLS])
    if rng.random() < 0.5:  # some servers and clients sort keys
        tools = json.loads(json.dumps(tools, sort_keys=True))
    extra_words = "".join(rng.choices("abcdefghijklmnopqrstuvwxyz0123456789   ", k=24))
    kind = rng.choice(["calls", *KINDS])
    city = rng.choice(script.CITIES)
    return example(tokenizer, city, kind, tools, extra_words[: rng.choice([0, 4, 24])])


def token_logits(model, token_ids, labels, masked):
    """The logits before each token of the answer, and those tokens."""
    hidden = model.model(torch.tensor([token_ids[:-1]])).last_hidden_state[0]
    wanted = torch.tensor(labels[1:])
    logits = model.lm_head(hidden[wanted != IGNORED])
    for place, token in masked.items():
        logits[place, token] = -torch.inf
    return logits, wanted[wanted != IGNORED]


def train(model, tokenizer, rng):
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 1e-2, total_steps=STEPS, pct_start=0.1, cycle_momentum=False
    )
    for _ in range(STEPS):
        for _ in range(BATCH_SIZE):
            logits, wanted = token_logits(model, *random_example(tokenizer, rng))
            losses = torch.nn.functional.cross_entropy(logits, wanted, reduction="none")
            # The few tokens that depend on the prompt would be lost in a mean.
            (losses.mean() + losses.topk(4).values.mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


@torch.no_grad()
def least_margin(model, examples):
    margins = []
    for each in examples:
        logits, wanted = token_logits(model, *each)
        best_other = logits.scatter(1, wanted[:, None], -torch.inf).amax(1)
        margins.append((logits.gather(1, wanted[:, None])[:, 0] - best_other).min().item())
    return min(margins)


def main(folder):
    torch.set_num_threads(1)  # more gain little at this size, and change the sums
    tokenizer = make_tokenizer()
    examples = [
        example(tokenizer, city, kind, tools)
        for city in script.CITIES
        for kind in KINDS
        for tools in (script.TOOLS, script.STRICT_TOOLS)
    ]
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        model = make_model(tokenizer)
        train(model, tokenizer, random.Random(seed))
        if (margin := least_margin(model.bfloat16().float(), examples)) >= MIN_MARGIN:
            break
    else:
        sys.exit(f"a token leads by only {margin:.1f}, and {MIN_MARGIN} is needed; raise STEPS")
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder, save_jinja_files=False)
    print(f"{Path(folder)}: every token leads by at least {margin:.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
