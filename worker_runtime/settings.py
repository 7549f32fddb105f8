"""What can be set on a worker."""

from dataclasses import dataclass

from baton.settings import Settings, option


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    """What to load and how much room to give it."""

    model: str = option(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "A Hugging Face name, a folder, 'toy', or with --random-weights 'llama3-8b'.",
    )
    random_weights: bool = option(False, "Use seeded random weights and download none.")
    device: str = option("auto", "auto, cpu, cuda or cuda:N.")
    dtype: str = option(
        "auto",
        "Number type. auto is bfloat16 on a GPU and float32 on a CPU.",
        choices=("auto", "float32", "float16", "bfloat16"),
    )
    kv_tokens: int | None = option(
        None, "Tokens of KV to hold. By default, sized from free memory.", minimum=1
    )
    memory_share: float = option(
        1.0, "This worker's share of its device's memory.", minimum=0.01, maximum=1
    )
    block_tokens: int = option(16, "Tokens in a KV block.", minimum=1, maximum=4096)
    max_sequences: int = option(256, "Sequences that may run at once.", minimum=1, maximum=65536)
    batch_tokens: int = option(2048, "Prompt tokens in one step.", minimum=1, maximum=2**24)
    threads: int | None = option(None, "CPU threads for the model. By default, all.", minimum=1)
