import functools

import tokenizers

from baton.adapter import EngineSettings, Vocabulary, serve
from baton.cli.service import ProcessSettings, run_service
from baton.net.channels import check_address
from worker_runtime.backend import LoadError


def run(engine: EngineSettings, process: ProcessSettings) -> None:
    check_address(engine.scheduler, "--scheduler")
    # Kept, so that joining again after an outage does not depend on a model hub.
    run_service(serve(engine, functools.cache(load_vocabulary)), process)


def load_vocabulary(source: str) -> Vocabulary:
    """Reads a checkpoint's small files. It needs neither the weights nor torch."""
    from worker_runtime.models.checkpoint.files import Checkpoint
    from worker_runtime.models.checkpoint.text import language_config, read_text_config

    try:
        checkpoint = Checkpoint(source, lambda _: None)
    except LoadError as error:
        raise LoadError(str(error).replace("--model", "--tokenizer")) from None
    config = checkpoint.json("config.json")
    text = read_text_config(checkpoint, config)
    if text.tokenizer is None:
        raise LoadError(f"{source} has no tokenizer.json; check --tokenizer")
    tokenizer = tokenizers.Tokenizer.from_str(text.tokenizer.tokenizer_json)
    # A model may have rows, and so write ids, that its tokenizer lacks.
    size = max(tokenizer.get_vocab_size(), language_config(config).get("vocab_size") or 0)
    return Vocabulary(text.tokenizer, size, text.eos_token_ids, text.sampling_defaults)
