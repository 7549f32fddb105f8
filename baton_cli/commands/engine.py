import functools

import tokenizers

from baton.adapter import EngineSettings, Vocabulary, serve
from baton.channels import check_address
from baton.cli.service import ProcessSettings, run_service
from worker_runtime.backend import LoadError


def run(engine: EngineSettings, process: ProcessSettings) -> None:
    check_address(engine.scheduler, "--scheduler")
    # Kept, so that joining again after an outage does not depend on a model hub.
    run_service(serve(engine, functools.cache(load_vocabulary)), process)


def load_vocabulary(source: str) -> Vocabulary:
    """Reads a checkpoint's small files. It needs neither the weights nor torch."""
    from worker_runtime.models.checkpoint.files import Checkpoint
    from worker_runtime.models.checkpoint.text import eos_token_ids, read_tokenizer

    try:
        checkpoint = Checkpoint(source, lambda _: None)
    except LoadError as error:
        raise LoadError(str(error).replace("--model", "--tokenizer")) from None
    message = read_tokenizer(checkpoint)
    if message is None:
        raise LoadError(f"{source} has no tokenizer.json; check --tokenizer")
    tokenizer = tokenizers.Tokenizer.from_str(message.tokenizer_json)
    config = checkpoint.json("config.json")
    text_config = config.get("text_config") or config  # of a model that also takes images
    named_end = {"eos_token_id": tokenizer.token_to_id(message.special_tokens.get("eos_token", ""))}
    return Vocabulary(
        message,
        # A model may have rows, and so write ids, that its tokenizer lacks.
        max(tokenizer.get_vocab_size(), text_config.get("vocab_size") or 0),
        eos_token_ids(checkpoint.json("generation_config.json"), text_config, named_end),
    )
