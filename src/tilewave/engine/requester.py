"""Checks a caller's tokens and settings against a model, and makes the engine's requests of them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from tilewave.checkpoints.tokenizer import Tokenizer
from tilewave.engine.grammar import Grammar, Grammars
from tilewave.engine.reply import Reply
from tilewave.engine.request import Request, Sampling
from tilewave.errors import InvalidTypeError, InvalidValueError
from tilewave.runtime.arguments import integer


class Requester:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, context: int) -> None:
        self.tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._context = context

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.tokenizer.of_transformers, self._vocabulary, self.tokenizer.stop_tokens)

    def requests(
        self,
        prompts: list[list[int]],
        rules: Sampling,
        max_new_tokens: int,
        stop: Any,
        *,
        grammar: Grammar | None = None,
        decode: Callable[[Sequence[int]], str] | None = None,
    ) -> list[Request]:
        budget = integer("max_new_tokens", max_new_tokens, least=0)
        stops = _stop_strings(stop)
        repeats: Counter[tuple[int, ...]] = Counter()
        requests = []
        for prompt in prompts:
            request = Request(
                self.token_ids(self.within_context(prompt, "prompt"), "prompt"),
                replace(rules, repeat=repeats[tuple(prompt)]),
                max_new_tokens=min(budget, self._context - len(prompt) + 1),  # the last token is not fed back
                stop_tokens=self.tokenizer.stop_tokens,
                reply=Reply(decode or self.tokenizer.continuation, stops),
                grammar=grammar and grammar.copy(),
            )
            requests.append(request)
            repeats[tuple(prompt)] += 1
        return requests

    def token_ids(self, tokens: Any, name: str) -> list[int]:
        tokens, last = listed(tokens), self._vocabulary - 1
        if not isinstance(tokens, Sequence) or isinstance(tokens, str):
            raise InvalidTypeError(f"{name} is {type(tokens).__name__}; it must be a list of integers")
        return [
            token
            if type(token) is int and 0 <= token <= last
            else integer(f"a token in {name}", token, least=0, most=last)
            for token in tokens
        ]

    def within_context(self, tokens: list[int], name: str) -> list[int]:
        if len(tokens) > self._context:
            raise InvalidValueError(
                f"{name} has {len(tokens)} tokens, and the context holds {self._context}; shorten it or raise that"
            )
        return tokens


def listed(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def _stop_strings(stop: Any) -> list[str]:
    stops = [stop] if isinstance(stop, str) else [] if stop is None else stop
    if not isinstance(stops, list | tuple | set | frozenset) or not all(isinstance(one, str) for one in stops):
        raise InvalidTypeError(f"stop is {stop!r:.60}; it must be a string or a list of strings")
    if not all(stops):
        raise InvalidValueError("stop holds an empty string, which would end every reply at once")
    return list(stops)
