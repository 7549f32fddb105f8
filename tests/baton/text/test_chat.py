"""Chat templates, against transformers as the reference."""

import pytest

from baton.text import ChatError, ChatTemplate, Message, chat

CHAT = [
    Message("system", "Be <brief> & say “é”."),
    Message("user", " {{ 1 + 1 }} \r\n"),
    Message("assistant", "2"),
    Message("user", "Why?"),
]
VARIABLES = {"bos_token": "<s>", "eos_token": "</s>"}
TEMPLATES = [
    """{{ bos_token }}
  {% for m in messages %}
    {% if m['role'] == 'system' %}{% continue %}{% endif %}
[{{ m.role | upper }}] {{ m.content | trim }}{{ eos_token }}
    {% if loop.index > 2 %}{% break %}{% endif %}
  {% endfor %}
{% if add_generation_prompt %}[ASSISTANT]{% endif %}
""",
    "{{ messages | tojson }}{{ messages[0] | tojson(indent=2, sort_keys=True) }}"
    "{{ messages[:1] | tojson(ensure_ascii=True, separators=(',', ':')) }}",
    "{% set n = 1 %}{% for m in messages %}\n  {% generation %}\n{% set n = 2 %}{{ m.content }}"
    "{% endgeneration %}\n{{ n }}{% endfor %}",
    "{{ strftime_now('%Y') }} {{ tools is none }} {{ documents }} "
    "{{ missing is defined }}{{ missing }}",
    "{% set ns = namespace(n=0) %}"
    "{% macro say(m) %}{{ m.content.split('a')[-1] * 2 }}{% endmacro %}"
    "{% for i in range(messages | length) %}{% set ns.n = ns.n + 2 ** i %}{{ say(messages[i]) }}"
    "{% endfor %}{{ ns.n }}",
]


@pytest.mark.parametrize("source", TEMPLATES, ids=range(len(TEMPLATES)))
def test_a_template_renders_as_in_transformers(source):
    from transformers.utils.chat_template_utils import render_jinja_template

    (expected,), _ = render_jinja_template(
        [[message._asdict() for message in CHAT]],
        chat_template=source,
        add_generation_prompt=True,
        **VARIABLES,
    )
    assert ChatTemplate(source, VARIABLES).render(CHAT) == expected


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("{{ raise_exception('roles must alternate') }}", "^roles must alternate$"),
        ("{% if %}", "Expected an expression"),
        ("{{ messages[9].content }}", "no element 9"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'a' * 2000 }}", "more than 1,000 characters"),
        ("{% for _ in range(2000) %}a{% endfor %}", "more than 1,000 characters"),
        ("{{ 9 ** 9999 }}", "more than 4096 bits"),
    ],
)
def test_a_template_that_fails_or_overreaches_is_a_chat_error(source, complaint, monkeypatch):
    monkeypatch.setattr(chat, "MAX_RENDERED_CHARS", 1000)
    with pytest.raises(ChatError, match=complaint):
        ChatTemplate(source, {}).render(CHAT)


def test_a_template_that_loops_on_is_stopped(monkeypatch):
    monkeypatch.setattr(chat, "MAX_RENDER_CPU_S", 0.02)
    source = "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}"
    with pytest.raises(ChatError, match=r"ran for more than 0\.02 s"):
        ChatTemplate(source, {}).render(CHAT)
