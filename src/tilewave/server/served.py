"""A model that is loaded and ready for requests."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from tilewave.engine.core import Engine
from tilewave.model import Model, parts_of
from tilewave.server.chats import Chats
from tilewave.server.jobs import Jobs
from tilewave.server.relay import Relay


@dataclass(frozen=True)
class Defaults:
    """For requests that do not say."""

    sampling: Mapping[str, Any]
    template_args: Mapping[str, Any]
    thinking_budget: int | None


class Served:
    def __init__(self, name: str, model: Model, defaults: Defaults) -> None:
        driver, requester = parts_of(model)
        self.name = name
        self.jobs = Jobs(
            requester, Chats(requester, defaults.template_args, defaults.thinking_budget), defaults.sampling
        )
        self.relay = Relay(driver)
        self._parts = ExitStack()
        self._parts.enter_context(model)
        self._parts.enter_context(driver.in_background())

    @property
    def engine(self) -> Engine:
        return self.relay.driver.engine

    @property
    def summary(self) -> str:
        tokenizer = self.jobs.tokenizer
        calls = f"{tokenizer.template.family.name} tool calls" if tokenizer.has_chat_template else "no chat template"
        defaults = ", ".join(f"{name} {value:g}" for name, value in self.jobs.sampling.items())
        return f"{self.jobs.requester.context} tokens of context | {calls} | by default {defaults}"

    def close(self) -> None:
        self._parts.close()


class Models(Protocol):
    """Those that a server offers."""

    @property
    def loaded(self) -> list[Served]:
        """The most recently used last."""

    @property
    def may_see(self) -> bool:
        """Whether any may take images."""

    async def names(self) -> list[str]: ...

    def using(self, name: object) -> AbstractAsyncContextManager[Served]:
        """The model that a request names, which stays loaded during the block."""

    def close(self) -> None: ...


class OneModel:
    """It answers to any name."""

    def __init__(self, served: Served) -> None:
        self.loaded = [served]
        self.may_see = served.jobs.requester.sees

    async def names(self) -> list[str]:
        return [self.loaded[0].name]

    def using(self, name: object) -> AbstractAsyncContextManager[Served]:
        return nullcontext(self.loaded[0])

    def close(self) -> None:
        self.loaded[0].close()
