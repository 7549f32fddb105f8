"""The models that the server knows, from its configuration or from workers, by any name."""

from collections.abc import Callable, Iterator, Mapping
from time import monotonic

from grpc import StatusCode

from scheduler_svc.server import limits
from scheduler_svc.server.errors import Refusal, Status, invalid, refusal
from scheduler_svc.server.requests.model import Model
from scheduler_svc.server.settings import ModelEntry


class ModelRegistry:
    def __init__(
        self, listed: Mapping[str, ModelEntry], new_model: Callable[[str, tuple[str, ...]], Model]
    ) -> None:
        self._new_model = new_model
        self._models: list[Model] = []
        self._by_name: dict[str, Model] = {}
        self._used_s: dict[Model, float] = {}  # of those that only workers have named
        for name, entry in listed.items():
            self._add(name, tuple(entry.aliases))

    def __len__(self) -> int:
        return len(self._models)

    def __iter__(self) -> Iterator[Model]:
        return iter(self._models)

    def knows(self, name: str) -> bool:
        return name in self._by_name or self.with_adapter(name) is not None

    def with_adapter(self, name: str) -> Model | None:
        """A model's own name goes before another's adapter."""
        if name in self._by_name:
            return None
        return next((model for model in self._models if name in model.adapters), None)

    def find(self, name: str) -> Model:
        """The model that a request means. Raises Refusal."""
        if model := self._by_name.get(name):
            return model
        if name:
            raise Refusal(self.not_found(name))
        if len(self._models) == 1:
            return self._models[0]
        served = [model for model in self._models if model.core.workers]
        if len(served) != 1:
            raise invalid(f"model must be set, to one of {self._names()}")
        return served[0]

    def find_or_add(self, name: str) -> Model:
        """The model that a worker means. Raises Refusal."""
        if model := self._by_name.get(name):
            if model in self._used_s:
                self._used_s[model] = monotonic()
            return model
        if len(self._models) >= limits.MAX_MODELS:
            message = f"the scheduler knows {limits.MAX_MODELS:,} models, which is the limit"
            raise refusal(StatusCode.FAILED_PRECONDITION, message)
        model = self._add(name, ())
        self._used_s[model] = monotonic()
        return model

    def forget_unused(self, has_pending: Callable[[Model], bool]) -> Iterator[Model]:
        """Yields those that it forgets. Call it often. A listed model is never forgotten."""
        now_s = monotonic()
        for model, used_s in list(self._used_s.items()):
            core = model.core
            if core.workers or core.waiting or model.joining.locked() or has_pending(model):
                self._used_s[model] = now_s
            elif now_s - used_s > limits.FORGET_MODEL_S:
                self._models.remove(model)
                del self._by_name[model.name], self._used_s[model]
                yield model

    def not_found(self, name: str) -> Status:
        return Status(StatusCode.NOT_FOUND, f"model {name!r} is unknown; use {self._names()}")

    def _names(self) -> str:
        return ", ".join(repr(model.name) for model in self._models[:16])

    def _add(self, name: str, aliases: tuple[str, ...]) -> Model:
        model = self._new_model(name, aliases)
        self._models.append(model)
        self._models.sort(key=lambda each: each.name)
        self._by_name |= dict.fromkeys((name, *aliases), model)
        return model
