"""--chat-template and the flags for formats, on a real worker behind a real gateway."""

import openai
import pytest

from tests.support.cluster import Cluster
from tests.support.tool_caller.chats import function
from worker_runtime.toy.chat import CHAT_TEMPLATE

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def create(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    template = folder / "template.jinja"
    template.write_text("{% if not tools %}é{% else %}" + CHAT_TEMPLATE + "{% endif %}", "utf-16")
    with Cluster(folder) as cluster:
        cluster.add("decode", chat_template=template, reasoning_format="think", toy_step_ms=0)
        url = cluster.add_gateway().url
        cluster.wait_ready()
        with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:

            def create(content, **options):
                messages = [{"role": "user", "content": content}]
                return client.chat.completions.create(model="toy", messages=messages, **options)

            yield create


def test_the_file_is_the_template_and_the_formats_are_applied(create):
    assert create("Anything", max_tokens=1).usage.prompt_tokens == len("é".encode())
    message = create('@think Hm. @call f {"a": 1}', tools=[function("f")]).choices[0].message
    assert message.reasoning_content == "Hm."
    assert [call.function.arguments for call in message.tool_calls] == ['{"a": 1}']


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_ends_inside_a_character_ends_with_the_replacement(create, stream):
    reply = create("@say a€", tools=[function("f")], max_tokens=3, stream=stream)
    messages = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
    assert "".join(message.content or "" for message in messages) == "a\ufffd"
