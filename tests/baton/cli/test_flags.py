from dataclasses import dataclass
from typing import Annotated

import pytest
import typer

from baton.cli import flags
from baton.config.settings import SettingError, Settings, option


@dataclass(frozen=True, kw_only=True)
class Sample(Settings):
    port: int = option(1, "", maximum=100)
    lending: bool = option(True, "")
    label: str | None = option(None, "")
    wait_s: float = option(1.0, "")
    stop: tuple[str, ...] = option((), "")
    hidden: int = option(7, "")


@pytest.fixture
def parse(tmp_path, monkeypatch):
    def parse(*arguments, file=None, **variables):
        seen = []

        def run(sample: Annotated[Sample, flags.Without("hidden")]):
            seen.append(sample)

        if file is not None:
            (tmp_path / "c.yaml").write_text(file)
            monkeypatch.setenv("BATON_CONFIG", str(tmp_path / "c.yaml"))
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        app = typer.Typer()
        app.command()(flags.with_flags(run))
        app(list(arguments), standalone_mode=False)
        return seen[0]

    return parse


def test_flags_win_over_variables_and_those_over_the_file(parse):
    file = "port: 2\nlabel: file\nwait-s: 2\nlending: false"
    sample = parse("--port=1", "--lending", file=file, BATON_PORT="3", BATON_LABEL="variable")
    assert sample == Sample(port=1, lending=True, label="variable", wait_s=2.0)


def test_a_switch_can_be_turned_off_from_each_source(parse):
    assert parse().lending is True
    assert parse("--no-lending").lending is False
    assert parse(file="lending: no").lending is False
    assert parse(file="", BATON_LENDING="0").lending is False


def test_a_repeated_flag_is_a_list_in_the_other_sources(parse):
    assert parse("--stop=a", "--stop=b c").stop == ("a", "b c")
    assert parse(file="stop: [a, b c]").stop == ("a", "b c")
    assert parse(BATON_STOP='["a", "b c"]').stop == ("a", "b c")
    assert parse(BATON_STOP="b c").stop == ("b c",)


def test_settings_pass_through_the_environment_unchanged(parse):
    sample = Sample(port=9, lending=False, label="a b", wait_s=1 / 3, stop=("\n", '"'))
    assert parse(**dict(flags.as_variables(sample))) == sample


def test_an_empty_variable_and_a_kubernetes_service_link_count_as_unset(parse):
    assert parse(BATON_PORT="tcp://127.0.0.1:50051", BATON_WAIT_S="") == Sample()


def test_a_field_that_a_command_leaves_out_has_no_flag_or_variable(parse):
    assert parse(BATON_HIDDEN="1").hidden == 7
    with pytest.raises(typer.TyperException, match="No such option"):
        parse("--hidden=1")


def test_a_file_may_hold_the_keys_of_other_commands_but_no_others(parse):
    assert parse(file="port: 5\nkv-tokens: 64\npolicy: fcfs\ntenants: {a: {}}").port == 5
    with pytest.raises(SettingError, match="unknown key 'kv-token'; did you mean kv_tokens"):
        parse(file="kv-token: 64")


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["--port=x"], {}, "--port must be a whole number, not 'x'"),
        (["--port=101"], {}, "--port must be at most 100, not 101"),
        ([], {"BATON_PORT": "101"}, "BATON_PORT must be at most 100, not 101"),
        ([], {"BATON_LENDING": "nope"}, "BATON_LENDING must be true or false, not 'nope'"),
    ],
)
def test_an_error_names_the_source_of_the_value(parse, arguments, variables, message):
    with pytest.raises(SettingError) as caught:
        parse(*arguments, **variables)
    assert str(caught.value) == message
