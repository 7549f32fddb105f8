"""Runs a `baton` command in this process, which saves starting an interpreter."""

import contextlib
import io
import json
from typing import NamedTuple

from baton_cli.main import main


class Done(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def baton(*arguments) -> Done:
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main(list(map(str, arguments)))
        except SystemExit as end:
            return Done(end.code or 0, out.getvalue(), err.getvalue())


def write_trace(path, *rows):
    usual = {"timestamp": 0, "input_length": 100, "output_length": 5}
    path.write_text("".join(json.dumps(usual | row) + "\n" for row in rows))
    return path


def read_records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
