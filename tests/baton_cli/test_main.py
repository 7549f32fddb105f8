import io
import subprocess
import sys

import pytest

from baton.config.settings import SettingError
from baton_cli import commands
from baton_cli.commands.operate import generate
from baton_cli.main import main


def run_main(capsys, *arguments):
    with pytest.raises(SystemExit) as caught:
        main(arguments)
    return caught.value.code, *capsys.readouterr()


@pytest.mark.parametrize("command", commands.SUMMARIES)
def test_every_command_has_help(capsys, command):
    status, output, _ = run_main(capsys, command, "--help")
    assert status == 0
    assert f"Usage: baton {command}" in output
    assert "--config FILE" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generat"], "No such command 'generat'. Did you mean 'generate'?"),
        (["generate", ""], "the prompt is empty; give one as an argument, or on standard input"),
        *(
            (
                [name, "--scheduler=http://127.0.0.1:0"],
                "--scheduler must be HOST:PORT; leave out http://",
            )
            for name in ("status", "prefill", "decode")
        ),
        (["up", "--decode=0"], "--decode must be at least 1, not 0"),
        (
            ["up", "--port=9", "--http-port=9"],
            "--port and --http-port are both 9; they must differ",
        ),
        (["status", "--config=\x1b[2J\nx"], "cannot read \ufffd[2J x: No such file or directory"),
    ],
)
def test_a_mistake_gets_one_line(capsys, arguments, message):
    assert run_main(capsys, *arguments) == (2, "", f"baton: error: {message}\n")


def test_up_refuses_an_unknown_policy_before_it_starts_anything(capsys):
    status, _, errors = run_main(capsys, "up", "--model=toy", "--policy=nope")
    assert (status, errors.count("\n")) == (2, 1)
    assert errors.startswith("baton: error: --policy must be one of ")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_piped_prompt_reads_the_same_however_it_was_saved(monkeypatch, encoding):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("café\r\n€5".encode(encoding))))
    assert generate._read_stdin() == "café\n€5"


@pytest.mark.parametrize("data", ["Hi".encode("utf-16")[:-1], "検索".encode("shift_jis")])
def test_a_piped_prompt_that_is_not_unicode_is_refused(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    with pytest.raises(SettingError, match=r"standard input: .* save it as UTF-8"):
        generate._read_stdin()


def test_the_version_is_shown(capsys):
    status, output, _ = run_main(capsys, "--version")
    assert (status, output.split()[0], output.count(".")) == (0, "baton", 2)


def test_the_list_of_commands_imports_none_of_them():
    command = [sys.executable, "-X", "importtime", "-m", "baton_cli", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"grpc", "numpy", "aiohttp", "torch", "rich"}
    assert all(name in done.stdout for name in commands.SUMMARIES)
