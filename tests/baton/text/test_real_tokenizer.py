"""A published tokenizer and chat template, against transformers."""

import random

import pytest

from baton.text import Codec, Message
from baton.v1 import worker_pb2


@pytest.mark.slow
def test_smollm2_encodes_and_decodes_as_in_transformers():
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    codec = Codec(
        worker_pb2.Tokenizer(
            tokenizer_json=reference.backend_tokenizer.to_str(),
            chat_template=reference.chat_template,
        )
    )
    text = "Grüße,  世界! 😀\r\n\tdef f(): ..."
    chat = [{"role": "user", "content": text}]
    expected = reference.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert codec.encode_chat([Message("user", text)]).tolist() == expected
    assert codec.encode(text).tolist() == reference.encode(text)

    token_ids = list(range(len(reference)))
    random.Random(0).shuffle(token_ids)
    decoder = codec.decoder()
    pieces = [*map(decoder.push, token_ids), decoder.flush()]
    assert "".join(pieces) == reference.decode(token_ids, skip_special_tokens=True)
