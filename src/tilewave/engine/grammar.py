"""Keeps a reply to a grammar, through llguidance."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Protocol, Self

import numpy as np

from tilewave.engine.json_schema import unusable
from tilewave.errors import InvalidValueError, UnsupportedError

# With free whitespace, a small model may write nothing else.
_ONE_LINE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Constraint(Protocol):
    """Decides which tokens may come next in one reply. Its methods run on the engine's thread."""

    def advance(self, token: int) -> None: ...

    def allowed(self) -> np.ndarray | None:
        """A bit for each token of the vocabulary, in bytes; or None for all of them."""

    def copy(self) -> Self:
        """At the same place."""


def masks_along(constraint: Constraint, drafts: Sequence[int], ends: Collection[int]) -> Iterator[np.ndarray | None]:
    """Now and after each draft, for as long as those could be accepted. The constraint stays where it is."""
    yield (mask := constraint.allowed())
    for depth, token in enumerate(drafts):
        if token in ends or (mask is not None and not mask[token // 8] >> token % 8 & 1):
            return
        constraint = constraint if depth else constraint.copy()
        constraint.advance(token)
        yield (mask := constraint.allowed())


class Grammar:
    """One reply's place in a grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_accepting()

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    def takes(self, token: int) -> bool:
        """Advance, if the token is allowed."""
        return self._matcher.try_consume_tokens([token]) == 1

    def allowed(self) -> np.ndarray:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            cause = _first_line(self._matcher.get_error())
            raise InvalidValueError(f"the reply cannot follow the JSON schema: {cause}")
        return bits


class Grammars:
    """Compiles grammars for one vocabulary. Reading that takes about a second."""

    def __init__(self, tokenizer: Any, vocabulary: int, stop_tokens: frozenset[int]) -> None:
        try:
            import llguidance.hf
        except ImportError:
            raise UnsupportedError("a JSON schema needs llguidance: pip install 'tilewave[serve]'") from None
        ends = sorted(token for token in stop_tokens if token < vocabulary)
        if not ends:
            raise UnsupportedError("a JSON schema needs a stop token to end the reply, and this model has none")
        try:
            self._tokens = llguidance.hf.from_tokenizer(tokenizer, max(vocabulary, len(tokenizer)), ends)
        except ValueError as error:
            raise UnsupportedError(f"llguidance cannot read this model's tokenizer: {error}") from None
        added = tokenizer.added_tokens_decoder.items()
        # No text in a grammar matches these. It must name them by their numbers.
        self.special_tokens = {
            token.content: number for number, token in added if self._tokens.is_special_token(number)
        }
        self._compiled = lru_cache(128)(self._compile)

    def of_schema(self, schema: Mapping[str, Any]) -> Grammar:
        """`schema` comes from `enforceable`."""
        return self.of_lark(f"start: %json {json.dumps({**schema, 'x-guidance': _ONE_LINE})}")

    def of_lark(self, text: str) -> Grammar:
        return self._compiled(text).copy()

    def spelling(self, text: str) -> Sequence[int]:
        """Ordinary tokens, none of which holds more than one character."""
        return [token for character in text for token in self._tokens.greedy_tokenize(character)]

    def _compile(self, text: str) -> Grammar:
        from llguidance import LLMatcher

        matcher = LLMatcher(self._tokens, LLMatcher.grammar_from_lark(text), log_level=0)
        matcher.compute_bitmask()  # the first costs the most, and here it holds up no other request
        if matcher.is_error():
            raise unusable(_first_line(matcher.get_error()))
        return Grammar(matcher)


def mask_bytes(vocabulary: int) -> int:
    return -(-vocabulary // 8)


def token_mask(vocabulary: int, tokens: Iterable[int]) -> np.ndarray:
    bits = np.zeros(mask_bytes(vocabulary), np.uint8)
    for token in tokens:
        bits[token // 8] |= 1 << token % 8
    return bits


def _first_line(message: str) -> str:
    return message.strip().partition("\n")[0][:300]
