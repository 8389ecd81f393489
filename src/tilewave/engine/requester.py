"""Checks a caller's tokens and settings against a model, and makes the engine's requests of them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from tilewave.checkpoints.tokenizer import Tokenizer
from tilewave.engine.detokenizer import Detokenizer
from tilewave.engine.grammar import Grammar, Grammars
from tilewave.engine.request import Request
from tilewave.engine.sampling_options import SamplingOptions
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
        options: SamplingOptions,
        *,
        grammar: Grammar | None = None,
        decode: Callable[[Sequence[int]], str] | None = None,
    ) -> list[Request]:
        """`grammar` takes the place of the options' schema."""
        if grammar is None and options.json_schema is not None:
            grammar = self.grammars.compile(options.json_schema)
        repeats: Counter[tuple[int, ...]] = Counter()
        requests, controls = [], self.tokenizer.control_tokens
        for prompt in prompts:
            tokens = self.token_ids(self.within_context(prompt, "prompt"), "prompt")
            room = self._context - len(prompt) + 1  # the last token is not fed back
            request = Request(
                tokens,
                replace(options, max_new_tokens=min(options.max_new_tokens, room)),
                stop_tokens=self.tokenizer.stop_tokens,
                detokenizer=Detokenizer(decode or self.tokenizer.continuation, options.stop_strings),
                grammar=grammar and grammar.copy(),
                repeat=repeats[tuple(prompt)],
                message_ends=[position for position, token in enumerate(tokens) if token in controls],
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
                f"{name} has {len(tokens)} tokens, and the context holds {self._context}; "
                f"shorten the {name.replace('token_ids', 'text')}, or raise `context` (-c)"
            )
        return tokens


def listed(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values
