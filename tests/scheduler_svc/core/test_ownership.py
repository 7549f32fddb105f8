"""State changes only through its owner."""

import ast
from pathlib import Path

import pytest

from scheduler_svc import core

OWNED = {"request", "attempt", "worker", "state", "victim", "winner", "view", "tenant"}


def foreign_writes(source):
    written = (
        node
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
    )
    return [
        text
        for text in map(ast.unparse, written)
        if OWNED & {*text.replace("_", "").split(".")[:-1]}
    ]


@pytest.mark.parametrize("stage", ["queueing", "placement", "preemption", "batching", "policies"])
def test_no_stage_assigns_to_a_request_an_attempt_or_a_worker(stage):
    assert foreign_writes("self._state.requests[a] = attempt.blocks = 1") != []
    files = list((Path(core.__file__).parent / stage).rglob("*.py"))
    assert files
    assert {str(f): found for f in files if (found := foreign_writes(f.read_text()))} == {}
