"""How a reply is generated. The library, the commands and the server all fill in this one record."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from tilewave.errors import InvalidTypeError, InvalidValueError
from tilewave.runtime.arguments import integer, number, positive


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """The penalties come first, and then the temperature, top-k, top-p and min-p, as in transformers."""

    max_new_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | Collection[str] | None = ()
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    json_schema: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        integer("max_new_tokens", self.max_new_tokens, least=0)
        number("temperature", self.temperature, least=0)
        integer("top_k", self.top_k, least=0)
        number("top_p", self.top_p, least=0, most=1)
        number("min_p", self.min_p, least=0, most=1)
        positive("repetition_penalty", self.repetition_penalty)
        number("presence_penalty", self.presence_penalty)
        number("frequency_penalty", self.frequency_penalty)
        if self.seed is not None:
            integer("seed", self.seed, least=0, most=2**63)
        is_listed = isinstance(self.stop, str | list | tuple | set | frozenset | None)
        if not is_listed or not all(isinstance(stop, str) for stop in self.stop_strings):
            raise InvalidTypeError(f"stop is {self.stop!r:.60}; it must be a string or a list of strings")
        if not all(self.stop_strings):
            raise InvalidValueError("stop holds an empty string, which would end every reply at once")

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())

    @property
    def penalizes(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0
