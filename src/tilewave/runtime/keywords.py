"""Shows a record's fields as the keywords of a function that takes `**options`, for `help` and for editors."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def keywords_of(record: type) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        *named, _ = signature.parameters.values()
        fields = inspect.signature(record).parameters.values()
        function.__signature__ = signature.replace(parameters=[*named, *fields])  # type: ignore[attr-defined]
        return function

    return decorate
