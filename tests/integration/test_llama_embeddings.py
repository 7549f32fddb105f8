"""A real `llama-server --embeddings`, whose model can write no token."""

import importlib
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.cluster import Cluster, wait_until
from tests.support.llama_server import TOOLS, LlamaServer, write_encoder

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("llama"), pytest.mark.timeout(600)]

MODEL = "encoder"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("embeddings")


@pytest.fixture(scope="module")
def server(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(TOOLS / "python")
        write_encoder(importlib.import_module("gguf"), path := folder / "encoder.gguf")
    with LlamaServer(folder, model=path, alias=MODEL, embeddings=True, parallel=1) as server:
        yield server


@pytest.fixture(scope="module")
def cluster(folder, server):
    with Cluster(folder) as cluster:
        server.attach(cluster)
        yield cluster


@pytest.fixture(scope="module")
def sdk(cluster):
    url = f"{cluster.add_gateway().url}/v1"
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        yield client


@pytest.mark.parametrize("texts", ["one text", ["a first text", "and a second"]])
def test_its_vectors_equal_a_direct_calls(sdk, server, texts):
    through = sdk.embeddings.create(model=MODEL, input=texts)
    direct = server.ask("/v1/embeddings", {"input": texts})
    assert [each.embedding for each in through.data] == [
        each["embedding"] for each in direct["data"]
    ]
    assert through.usage.prompt_tokens == direct["usage"]["prompt_tokens"]


def test_it_is_sent_no_request_for_text(sdk, server):
    with pytest.raises(urllib.error.HTTPError):
        server.answer("hello", 1)
    with pytest.raises(openai.BadRequestError):
        sdk.completions.create(model=MODEL, prompt="hello")


def test_an_urgent_call_passes_a_queue(cluster, server, sdk):
    finished = []

    def embed(priority):
        texts = ["some text " * 8] * 16
        sdk.embeddings.create(model=MODEL, input=texts, extra_body={"priority": priority})
        finished.append(priority)

    with ThreadPoolExecutor(7) as pool:
        server.freeze()
        try:
            calls = [pool.submit(embed, 10) for _ in range(6)]
            wait_until(lambda: cluster.state().waiting == 5, "a queue")
            calls.append(pool.submit(embed, 0))
            wait_until(
                lambda: [r.priority for r in cluster.requests().values() if r.worker] == [0],
                "the urgent call to take the only slot",
            )
        finally:
            server.thaw()
        for call in calls:
            call.result()
    assert finished == [0] + [10] * 6
