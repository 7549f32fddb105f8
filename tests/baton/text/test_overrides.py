"""--chat-template, --tool-format and --reasoning-format."""

import pytest

from baton.config.chat import ChatSettings
from baton.config.settings import SettingError
from baton.text.overrides import overridden, read_overrides
from baton.v1.worker_pb2 import Tokenizer

TEMPLATE = "{% for m in messages %}\né {{ m.content }}\n{% endfor %}\n"
OWN = Tokenizer(tokenizer_json="{}", chat_template="a", tool_template="b", tool_format="hermes")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_replaces_both_templates_however_it_was_saved(tmp_path, encoding):
    (path := tmp_path / "t.jinja").write_text(TEMPLATE, encoding, newline="\r\n")
    overrides = read_overrides(ChatSettings(chat_template=path))
    assert overridden(OWN, overrides) == Tokenizer(tokenizer_json="{}", chat_template=TEMPLATE)


def test_flags_change_only_what_they_name():
    assert overridden(OWN, read_overrides(ChatSettings())) == OWN
    changed = overridden(OWN, read_overrides(ChatSettings(reasoning_format="none")))
    assert (changed.tool_template, changed.tool_format, changed.reasoning_format) == (
        "b",
        "hermes",
        "none",
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("", "must be a Jinja template"),
        ('{\n  "chat_template": "{{ messages }}"}', "must be a Jinja template"),
        ("{{ messages }}\n{% if %}", "line 2: "),
        ("a" * (2**20 + 1), "more than 1,048,576 bytes"),
    ],
    ids=range(5),
)
def test_a_file_that_is_no_template_stops_the_start(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "t").write_text(text)
    with pytest.raises(SettingError, match=f"--chat-template .*{cause}"):
        read_overrides(ChatSettings(chat_template=tmp_path / "t"))


def test_an_unknown_format_stops_the_start():
    with pytest.raises(
        SettingError, match="--reasoning-format must be one of think, mistral, none"
    ):
        read_overrides(ChatSettings(reasoning_format="qwen3"))
