"""Lets the sync and the async client share methods, each with its own types."""

import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

P = ParamSpec("P")
T = TypeVar("T")


class Blocking:
    """Marks a class whose coroutines block and never suspend, so that they need no event loop."""


class NonBlocking:
    """Marks a class whose coroutines are awaited as usual."""


class SyncOrAsync(Generic[P, T]):
    """Makes a coroutine method a plain method on a Blocking class."""

    def __init__(self, method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> None:
        @functools.wraps(method)
        def blocking(*args: Any, **kwargs: Any) -> Any:
            try:
                method(*args, **kwargs).send(None)
            except StopIteration as done:
                return done.value
            raise AssertionError("a blocking coroutine was suspended")

        self._methods: tuple[Any, Any] = (method, blocking)

    @overload
    def __get__(self, instance: None, owner: type) -> Callable[Concatenate[Any, P], Any]: ...
    @overload
    def __get__(self, instance: Blocking, owner: type) -> Callable[P, T]: ...
    @overload
    def __get__(
        self, instance: NonBlocking, owner: type
    ) -> Callable[P, Coroutine[Any, Any, T]]: ...
    def __get__(self, instance: object, owner: type) -> Any:
        return self._methods[issubclass(owner, Blocking)].__get__(instance, owner)
