"""Formats that other packages add."""

import tomllib

import pytest

from baton.text import TokenizerError
from baton.text.formats import ReasoningFormat, registry
from baton.v1.scheduler_pb2 import TOOL_CHOICE_REQUIRED
from tests.support.examples import ROOT
from tests.support.tool_caller.chats import Model, Parsed, chat_of, function

EXAMPLE = ROOT / "examples/tool_format"
MUSE = ReasoningFormat("<muse>", "</muse>")
TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.content.split('</muse>')[-1] }}"
    "{% for c in m.tool_calls %}<function={{ c.function.name }}>"
    "{{ c.function.arguments | tojson }}</function>{% endfor %}{% endfor %}"
)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    groups = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]
    groups["baton.tool_formats"]["broken"] = "no_such_module:Format"
    groups["baton.reasoning_formats"] = {"muse": f"{__name__}:MUSE"}
    lines = [
        line
        for group, names in groups.items()
        for line in (f"[{group}]", *(f"{name} = {target}" for name, target in names.items()))
    ]
    (info := tmp_path / "plug-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plug\nVersion: 1\n")
    (info / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE)
    registry._installed.cache_clear()
    yield
    registry._installed.cache_clear()


@pytest.mark.parametrize("flags", [{}, {"tool_format": "function-tag", "reasoning_format": "muse"}])
def test_the_example_is_found_by_name_and_from_the_template(installed, flags):
    model = Model(TEMPLATE, **flags)
    forced = model.tokenize(chat_of(tools=[function("f")], tool_choice=TOOL_CHOICE_REQUIRED))
    answer = "<muse>Hm</muse>" + "<function=f>{}</function>" * 2
    assert model.read(forced, answer) == Parsed("", "Hm", (("f", {}),) * 2)
    assert model.allows(forced, answer) and not model.allows(forced, answer.replace("=f", "=g"))


def test_a_format_that_is_missing_or_broken_is_named(installed):
    assert not Model(TEMPLATE, tool_format="none").codec.takes_tools
    with pytest.raises(TokenizerError, match="deepseek, broken, function-tag, none, not 'typo'"):
        Model(TEMPLATE, tool_format="typo")
    with pytest.raises(TokenizerError, match=r"broken could not be loaded.*no_such_module"):
        Model(TEMPLATE, tool_format="broken")
