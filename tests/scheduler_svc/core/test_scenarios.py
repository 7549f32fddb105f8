import os
from pathlib import Path

import pytest

from tests.support.scenario import Stage, parse, rewrite

FILES = sorted((Path(__file__).parent / "scenarios").glob("*.txt"))


@pytest.mark.parametrize(
    ("path", "scenario"),
    [
        pytest.param(path, scenario, id=f"{path.stem}: {scenario.name}")
        for path in FILES
        for scenario in parse(path)
    ],
)
def test_scenario(path, scenario):
    stage = Stage()
    outputs = [stage.play(stanza.commands) for stanza in scenario.stanzas]
    assert any(outputs), "the scenario shows nothing"
    stage.play(["run"])  # whatever is left must end too, with the right tokens
    if os.environ.get("REWRITE_SCENARIOS"):
        rewrite(path, scenario.name, outputs)
    else:
        assert outputs == [stanza.expected for stanza in scenario.stanzas]
