"""The fields that Baton knows. Those of plain text are served by any scheduler."""

from typing import Any

from baton.gateway.http.scheduling import BATON_FIELDS
from baton.gateway.reading.chat import TEXT_PARTS, THINKING_PART
from baton.gateway.reading.grammar import GRAMMAR_FIELDS

PENALTIES = {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}
_SUPPORTED = {
    *BATON_FIELDS,
    *PENALTIES,
    *("model", "n", "stream", "stream_options", "logprobs", "max_tokens", "max_completion_tokens"),
    *("temperature", "top_k", "top_p", "seed", "stop", "stop_token_ids", "ignore_eos"),
    "n_predict",
}
_IGNORED = {
    *("user", "safety_identifier", "metadata", "store", "parallel_tool_calls", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "verbosity"),
    *("cache_prompt", "guided_decoding_backend", "stream_interval"),
}
CHAT_FIELDS = frozenset({*_SUPPORTED, *_IGNORED, "messages", "top_logprobs"})
COMPLETION_FIELDS = frozenset({*_SUPPORTED, *_IGNORED, "prompt"})
# Extensions: fields that are served as tokens where the scheduler and the workers can.
_EXTENSIONS = {*GRAMMAR_FIELDS, "min_p", "logit_bias", "cache_salt", "echo"}
ALL_COMPLETION_FIELDS = COMPLETION_FIELDS | _EXTENSIONS
ALL_CHAT_FIELDS = (
    CHAT_FIELDS
    | _EXTENSIONS
    | {
        *("tools", "tool_choice", "functions", "function_call", "chat_template_kwargs"),
        *(
            "reasoning_effort",
            "include_reasoning",
            "continue_final_message",
            "add_generation_prompt",
        ),
    }
)
# Clients send back a reply's message with whatever they or its server added to it.
MESSAGE_FIELDS = frozenset(
    {
        *("role", "content", "id", "type", "status", "annotations", "parsed", "cache_control"),
        *("provider_specific_fields", "reasoning_details", "thinking_blocks"),
    }
)
ALL_MESSAGE_FIELDS = MESSAGE_FIELDS | {
    *("name", "refusal", "reasoning", "reasoning_content", "prefix"),
    *("tool_calls", "tool_call_id", "function_call"),
}
ALL_PARTS = (*TEXT_PARTS, THINKING_PART)
TOOL_ROLES = ("tool", "function")

# Values that ask for nothing, which many clients send as their defaults. A `reasoning_effort` of
# "none" is not among them: it stops a model such as Qwen3 from thinking.
NO_OP_VALUES: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "grammar": ("",),
    "id_slot": (-1,),
    "include_reasoning": (True,),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logit_bias": ({}, []),
    "min_p": (0,),
    "min_tokens": (0,),
    "mirostat": (0,),
    "modalities": (["text"],),
    "n_probs": (0,),
    "reasoning_format": ("auto", "deepseek"),
    "repeat_penalty": (1,),
    "response_format": ({"type": "text"}, {}),
    "return_progress": (False,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "separate_reasoning": (True,),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "stream_reasoning": (True,),
    "structured_outputs": ({},),
    "suffix": ("",),
    "timings_per_token": (False,),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "xtc_probability": (0,),
}
