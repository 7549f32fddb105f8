"""Scores say what each worker would cost a request. A plug-in is a function of the same kind."""

from baton.config.settings import SettingError
from scheduler_svc.core import plugins
from scheduler_svc.core.placement.scores.answer_time import answer_time
from scheduler_svc.core.placement.scores.decode_time import decode_time
from scheduler_svc.core.placement.scores.prefill_time import prefill_time
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.state.entities import Request
from scheduler_svc.core.state.view import Candidate, ClusterView, Score

__all__ = ["Candidate", "ClusterView", "Request", "Score", "load_scores"]

BUILT_IN: list[Score] = [
    prefill_time,
    decode_time,
    answer_time,
]


def load_scores(settings: CoreSettings) -> list[Score]:
    added = {name: plugins.load("baton.scores", "--score", name) for name in settings.score}
    for name, score in added.items():
        if not callable(score):
            raise SettingError(f"--score {name}: {score!r} is not a function")
    return [*BUILT_IN, *added.values()]
