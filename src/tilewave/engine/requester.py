"""Checks a caller's tokens and settings against a model, and makes the engine's requests of them."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from tilewave.checkpoints.tokenizer import Tokenizer
from tilewave.engine.detokenizer import Detokenizer
from tilewave.engine.grammar import Constraint, Grammars
from tilewave.engine.json_schema import enforceable
from tilewave.engine.request import Request
from tilewave.engine.sampling_options import SamplingOptions
from tilewave.errors import IgnoredWarning, InvalidTypeError, InvalidValueError
from tilewave.runtime.arguments import integer


class Requester:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, context: int) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary
        self.context = context

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.tokenizer.of_transformers, self.vocabulary, self.tokenizer.stop_tokens)

    def requests(
        self,
        prompts: list[list[int]],
        options: SamplingOptions,
        *,
        constraint: Constraint | None = None,
        decode: Callable[[Sequence[int]], str] | None = None,
    ) -> list[Request]:
        if options.json_schema is not None:
            schema, dropped = enforceable(options.json_schema)
            if dropped:
                message = f"decoding cannot enforce the JSON schema's {', '.join(sorted(dropped))}"
                warnings.warn(message, IgnoredWarning, stacklevel=1)
            constraint = self.grammars.of_schema(schema)
        repeats: Counter[tuple[int, ...]] = Counter()
        requests, controls = [], self.tokenizer.control_tokens
        for prompt in prompts:
            tokens = self.token_ids(self.within_context(prompt, "prompt"), "prompt")
            room = self.context - len(prompt) + 1  # the last token is not fed back
            request = Request(
                tokens,
                replace(options, max_new_tokens=min(options.max_new_tokens, room)),
                stop_tokens=self.tokenizer.stop_tokens,
                detokenizer=Detokenizer(decode or self.tokenizer.continuation, options.stop_strings),
                constraint=constraint and constraint.copy(),
                repeat=repeats[tuple(prompt)],
                message_ends=[position for position, token in enumerate(tokens) if token in controls],
            )
            requests.append(request)
            repeats[tuple(prompt)] += 1
        return requests

    def token_ids(self, tokens: Any, name: str) -> list[int]:
        tokens, last = listed(tokens), self.vocabulary - 1
        if not isinstance(tokens, Sequence) or isinstance(tokens, str):
            raise InvalidTypeError(f"{name} is {type(tokens).__name__}; it must be a list of integers")
        return [
            token
            if type(token) is int and 0 <= token <= last
            else integer(f"a token in {name}", token, least=0, most=last)
            for token in tokens
        ]

    def within_context(self, tokens: list[int], name: str) -> list[int]:
        if len(tokens) > self.context:
            raise InvalidValueError(
                f"{name} has {len(tokens)} tokens, and the context holds {self.context}; "
                f"shorten the {name.replace('token_ids', 'text')}, or raise `context` (-c)"
            )
        return tokens


def listed(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values
