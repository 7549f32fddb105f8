import json

import pytest
from aiohttp import web
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from baton.errors import StartupError
from baton_cli.commands.services.engine import load_vocabulary
from tests.support.commands import baton
from tests.support.fakes import mock_servers as mock


@pytest.fixture
def folder(tmp_path):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>", "<eot>"])
    files = {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": json.dumps({"eos_token": "<eot>"}),
        "generation_config.json": json.dumps({"top_k": 1}),
        "config.json": json.dumps({"text_config": {"vocab_size": 320, "eos_token_id": 256}}),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8-sig")
    return tmp_path


def test_the_vocabulary_has_the_models_padding_and_every_end_token(folder):
    vocabulary = load_vocabulary(str(folder))
    assert (vocabulary.size, vocabulary.eos_token_ids) == (320, (256, 257))


def test_a_folder_with_no_tokenizer_is_refused(tmp_path):
    with pytest.raises(StartupError, match=r"no tokenizer\.json; check --tokenizer"):
        load_vocabulary(str(tmp_path))


async def test_the_tokenizer_is_found_where_the_server_says_that_its_model_is(cluster, folder):
    tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))

    async def tokenize(request, body):
        return web.json_response({"tokens": tokenizer.encode(body["prompt"]).ids})

    server = mock.Vllm()
    card = server.cards()[0] | {"root": str(folder)}
    server.tokenize, server.cards = tokenize, lambda: [card]
    await cluster.add(server, load=load_vocabulary)
    server.script = tokenizer.encode("fine<eot>").ids
    answer = await cluster.client.generate("how?").result()
    assert (answer.text, answer.finish_reason) == ("fine", "stop")
    [offer] = await cluster.client.list_models()
    assert offer.sampling_defaults.top_k == 1


async def test_a_template_file_and_a_format_give_a_server_s_model_tools(cluster, tmp_path):
    (template := tmp_path / "tools.jinja").write_text("{{ tools }}{{ messages[0].content }}")
    await cluster.add(server := mock.Vllm(), chat_template=template, tool_format="mistral")
    server.script = list(b'[TOOL_CALLS]f[ARGS]{"a": 1}')
    chat = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"name": "f"}]}
    answer = await cluster.client.generate(**chat, max_tokens=len(server.script)).result()
    assert [(call.name, call.arguments) for call in answer.tool_calls] == [("f", '{"a": 1}')]


def test_the_command_needs_a_url():
    done = baton("engine")
    assert done.status == 2 and "--url must be the server's address" in done.err
