import pytest

from baton.config.settings import SettingError
from scheduler_svc.core.scheduler import check_plugins
from scheduler_svc.core.settings import CoreSettings
from tests.support.scenario import Stage


@pytest.mark.parametrize(
    ("score", "workers"),
    [((), ["a-p", "a-d"]), (("own-workers",), ["b-p", "b-d"])],
    ids=["without", "with"],
)
def test_the_example_score_steers_both_phases(install, score, workers):
    install(example="score")
    stage = Stage()
    stage.settings(score=score)
    stage.play(
        [f"worker {name}-{role[0]} {role}" for name in "ab" for role in ("prefill", "decode")]
    )
    lines = stage.play(["submit chat tenant=b", "show place pull", "run"])
    assert [line.split()[-1] for line in lines] == workers


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nearest", "--score must be one of broken, other, not 'nearest'"),
        ("broken", "could not be loaded: ModuleNotFoundError"),
        ("other", "is not a function"),
    ],
)
def test_a_score_that_cannot_be_used_is_refused_with_the_cause(install, name, message):
    install({"baton.scores": {"broken": "no_such_module:score", "other": "math:pi"}})
    with pytest.raises(SettingError, match=message):
        check_plugins(CoreSettings(score=(name,)))
