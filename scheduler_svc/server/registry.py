"""The models that the server knows, from its configuration or from workers, by any name."""

from collections.abc import Iterator, Mapping

from grpc import StatusCode

from scheduler_svc.server.errors import Ending, Refusal, invalid, refusal
from scheduler_svc.server.limits import MAX_MODELS
from scheduler_svc.server.model import Model, Shared
from scheduler_svc.server.settings import ModelEntry


class Registry:
    def __init__(self, listed: Mapping[str, ModelEntry], shared: Shared) -> None:
        self._shared = shared
        self._models: list[Model] = []
        self._by_name: dict[str, Model] = {}
        for name, entry in listed.items():
            self._add(name, tuple(entry.aliases))

    def __len__(self) -> int:
        return len(self._models)

    def __iter__(self) -> Iterator[Model]:
        return iter(self._models)

    def knows(self, name: str) -> bool:
        return name in self._by_name

    def find(self, name: str) -> Model:
        """The model that a request means. Raises Refusal."""
        if model := self._by_name.get(name):
            return model
        if name:
            raise Refusal(self.not_found(name))
        if len(self._models) != 1:
            raise invalid(f"model must be set, to one of {self._names()}")
        return self._models[0]

    def find_or_add(self, name: str) -> Model:
        """The model that a worker means. Raises Refusal."""
        if model := self._by_name.get(name):
            return model
        if len(self._models) >= MAX_MODELS:
            message = f"the scheduler knows {MAX_MODELS:,} models, which is the limit"
            raise refusal(StatusCode.FAILED_PRECONDITION, message)
        return self._add(name, ())

    def not_found(self, name: str) -> Ending:
        return Ending(StatusCode.NOT_FOUND, f"model {name!r} is unknown; use {self._names()}")

    def _names(self) -> str:
        return ", ".join(repr(model.name) for model in self._models[:16])

    def _add(self, name: str, aliases: tuple[str, ...]) -> Model:
        model = Model(name, aliases, self._shared)
        self._models.append(model)
        self._models.sort(key=lambda each: each.name)
        self._by_name |= dict.fromkeys((name, *aliases), model)
        return model
