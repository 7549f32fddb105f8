import ssl

import pytest
import trustme
from aiohttp import web

from baton.adapter import EngineSettings
from baton.adapter.discovery import discover
from baton.adapter.http.client import ServerClient
from baton.config.settings import SettingError
from baton.errors import StartupError
from tests.support.fakes import mock_servers as mock
from tests.support.fakes.mock_servers import EOS
from tests.support.rigs.adapter_rig import load_bytes
from tests.support.rigs.server_rig import until


async def hello_of(server, load=load_bytes, **flags):
    settings = EngineSettings(url=f"{server.url}/v1/", health_timeout_s=60, **flags)
    async with server:
        try:
            return (await discover(upstream := ServerClient(settings), settings, load)).hello
        finally:
            await upstream.close()


def having(server, **attributes):
    vars(server).update(attributes)
    return server


def no_tokenizer(source):
    raise StartupError("not found")


@pytest.mark.parametrize(
    ("server", "room", "adapters", "logprobs"),
    [
        (mock.Vllm, (1024, 256, 4096), ["sql"], True),
        (mock.Sglang, (1019, 48, 3200), ["sql"], True),
        (mock.Llama, (1024, 2, 2048), [], False),
        (lambda: having(mock.Llama(), slots=4), (1024, 4, 1024), [], False),
    ],
)
async def test_a_server_is_recognised_and_tells_its_limits(server, room, adapters, logprobs):
    hello = await hello_of(server())
    model, budgets = hello.model, hello.budgets
    kv_tokens = budgets.kv_blocks * model.block_tokens
    assert (model.context_tokens, budgets.max_sequences, kv_tokens) == room
    assert (model.name, model.vocab_size, model.eos_token_ids) == ("mock", EOS + 1, [EOS])
    assert (model.adapters, hello.abilities.logprobs) == (adapters, logprobs)
    assert hello.abilities.penalties and not hello.abilities.no_tokens


async def test_flags_win_over_what_the_server_tells():
    named = {"context_tokens": 99, "vocab_size": 300, "weights": "w"}
    hello = await hello_of(
        having(mock.Llama(), owner="a proxy"),
        **named,
        dialect="llama.cpp",
        eos_token_id=(7,),
        adapter=("a",),
        max_sequences=3,
        kv_tokens=160,
    )
    assert {name: getattr(hello.model, name) for name in named} == named
    assert (hello.model.eos_token_ids, hello.model.adapters) == ([7], ["a"])
    assert (hello.budgets.max_sequences, hello.budgets.kv_blocks) == (3, 10)


@pytest.mark.parametrize(("kind", "route"), [(mock.Vllm, "metrics"), (mock.Sglang, "info")])
async def test_flags_stand_in_for_a_route_that_is_forbidden(kind, route):
    server = having(kind(), **{route: mock.error(403)})
    hello = await hello_of(server, max_sequences=3, kv_tokens=160)
    assert (hello.budgets.max_sequences, hello.budgets.kv_blocks) == (3, 10)


async def test_a_route_that_is_missing_is_named(cluster):
    server = await cluster.start(mock.OpenAi())
    with pytest.raises(StartupError, match="answered /health with HTTP 404"):
        await cluster.adapt(server.url, dialect="vllm")


async def test_replicas_have_equal_weights_wherever_their_files_are():
    first, second = await hello_of(mock.Vllm()), await hello_of(mock.Vllm())
    other = await hello_of(mock.Vllm(), server_model="second-name")
    assert first.model.weights == second.model.weights != other.model.weights


async def test_a_plain_server_needs_its_limits_and_a_choice_among_models():
    with pytest.raises(StartupError, match="set --context-tokens and --max-sequences"):
        await hello_of(mock.OpenAi())
    several = having(mock.OpenAi(), cards=lambda: [{"id": "a"}, {"id": "b", "context_length": 50}])
    with pytest.raises(StartupError, match=r"--server-model .* 'a', 'b'"):
        await hello_of(several)
    hello = await hello_of(several, server_model="b", max_sequences=1)
    assert (hello.model.name, hello.model.context_tokens) == ("b", 50)
    assert hello.abilities.no_tokens and hello.abilities.passthrough


async def test_a_tokenizer_that_is_not_the_servers_is_refused():
    async def other(request, body):
        return web.json_response({"tokens": list(body["prompt"].lower().encode())})

    with pytest.raises(StartupError, match=r"'mine' is not the server's: for .The quick"):
        await hello_of(having(mock.Vllm(), tokenize=other), tokenizer="mine")


@pytest.mark.parametrize(
    ("attributes", "load", "cause"),
    [
        ({"returns_token_ids": False}, load_bytes, "returns no token ids"),
        ({"tokenize": mock.error(404)}, load_bytes, "/tokenize cannot confirm"),
        ({}, no_tokenizer, "found"),
    ],
)
async def test_without_token_ids_everything_is_passed_through(attributes, load, cause, caplog):
    server = having(mock.Vllm(), **attributes)
    assert (await hello_of(server, load)).abilities.no_tokens
    assert cause in caplog.text
    with pytest.raises(StartupError, match=cause):
        await hello_of(server, load, tokenizer="asked-for")


async def test_it_waits_for_a_server_that_is_still_loading(cluster):
    server = await cluster.start(having(mock.Llama(), models=mock.error(503)))
    cluster.adapt(server.url)
    await until(lambda: server.hits >= 2)
    del server.models
    assert (await cluster.joined()).name == "engine"


async def test_the_key_and_certificates_are_used_and_their_faults_are_named(cluster, tmp_path):
    ca, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    ca.issue_cert("127.0.0.1").configure_cert(context)
    ca.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    (tmp_path / "ca").write_bytes(b"\xef\xbb\xbf" + ca.cert_pem.bytes().replace(b"\n", b"\r\n"))
    ca.issue_cert("adapter").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own")
    (tmp_path / "key").write_text("sesame\r\n")
    own = {"server_client_cert": tmp_path / "own", "server_client_key": tmp_path / "own"}
    server = await cluster.start(mock.Vllm(key="sesame", tls=context))

    with pytest.raises(StartupError, match=r"not trusted .* --server-ca"):
        await cluster.adapt(server.url)
    with pytest.raises(StartupError, match="HTTP 401; check --server-key"):
        await cluster.adapt(server.url, server_ca=tmp_path / "ca", server_key="wrong", **own)
    cluster.adapt(server.url, server_ca=tmp_path / "ca", server_key_file=tmp_path / "key", **own)
    await cluster.joined()
    assert len((await cluster.client.generate("go", max_tokens=2).result()).token_ids) == 2


async def test_a_url_that_is_not_the_servers_root_is_refused(cluster):
    server = await cluster.start(mock.Vllm())
    with pytest.raises(StartupError, match="check --url"):
        await cluster.adapt(f"{server.url}/v1/chat/completions")
    server.models = server.health  # 200, and no JSON
    with pytest.raises(StartupError, match="check --url"):
        await cluster.adapt(server.url)


@pytest.mark.parametrize(
    "url",
    [
        "",
        "127.0.0.1:8000",
        "ftp://h",
        "http://",
        "http://h:x",
        "http://u:hunter2@h",
        "http://h?k=hunter2",
    ],
)
def test_a_bad_url_is_refused_and_not_quoted(url):
    with pytest.raises(SettingError, match="--url") as caught:
        EngineSettings(url=url)
    assert "hunter2" not in str(caught.value)


async def test_a_vllm_with_no_route_for_its_engines_health_joins():
    assert await hello_of(having(mock.Vllm(), engine_health=mock.error(404)))


@pytest.mark.parametrize(
    ("kind", "shared"), [(mock.Vllm, False), (mock.Sglang, False), (mock.Llama, True)]
)
async def test_a_cache_that_takes_no_salt_is_declared_and_logged(kind, shared, caplog):
    caplog.set_level("INFO", "baton")
    abilities = (await hello_of(kind())).abilities
    assert abilities.shared_cache == shared == ("shared by all tenants" in caplog.text)
    assert abilities.logit_filters and not (abilities.grammar or abilities.embeddings)


async def test_a_router_of_llama_servers_loads_its_model_and_is_like_any_other(cluster):
    assert (await hello_of(mock.LlamaRouter())).model == (await hello_of(mock.Llama())).model
    await cluster.add(mock.LlamaRouter())
    answer = await cluster.client.generate("go", max_tokens=3).result()
    assert answer.token_ids == mock.reference(b"go", 3)


async def test_a_router_that_loads_nothing_by_itself_is_waited_for(cluster, caplog):
    caplog.set_level("INFO", "baton")
    server = await cluster.start(having(mock.LlamaRouter(), autoload=False))
    cluster.adapt(server.url)
    await until(lambda: "it has not loaded 'mock'" in caplog.text)
    server.loaded = True
    await cluster.joined()
