"""Keeps a reply to a JSON schema, through llguidance."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewave.errors import InvalidTypeError, InvalidValueError, UnsupportedError

MAX_SCHEMA_BYTES = 2**16

# With free whitespace, a small model may write nothing else.
_ONE_LINE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """One reply's place in its schema. With `after`, the reply is free until it has written that token."""

    def __init__(self, matcher: Any, ends: Sequence[int], after: int | None) -> None:
        self._matcher = matcher
        self._ends = ends
        self._after = after
        self.seen = 0  # tokens of the reply

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._ends, self._after)

    def allowed(self, new: Sequence[int]) -> np.ndarray:
        """Take the reply's new tokens, and return a bit for each token of the vocabulary, in bytes."""
        for token in new:
            if self._after is None:
                self._matcher.consume_token(token)
            elif token == self._after:
                self._after = None
        self.seen += len(new)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise InvalidValueError(
                f"the reply cannot follow the JSON schema: {_first_line(self._matcher.get_error())}"
            )
        if self._after is not None:
            bits = np.full_like(bits, 255)
            for end in self._ends:
                bits[end // 8] &= 255 - (1 << end % 8)
        return bits


class Grammars:
    """Compiles schemas for one vocabulary. Reading that takes about a second."""

    def __init__(self, tokenizer: Any, vocabulary: int, stop_tokens: frozenset[int]) -> None:
        try:
            import llguidance.hf
        except ImportError:
            raise UnsupportedError("a JSON schema needs llguidance: pip install 'tilewave[serve]'") from None
        self._ends = sorted(token for token in stop_tokens if token < vocabulary)
        if not self._ends:
            raise UnsupportedError("a JSON schema needs a stop token to end the reply, and this model has none")
        try:
            self._tokens = llguidance.hf.from_tokenizer(tokenizer, max(vocabulary, len(tokenizer)), self._ends)
        except ValueError as error:
            raise UnsupportedError(f"llguidance cannot read this model's tokenizer: {error}") from None

    def compile(self, schema: Mapping[str, Any], after: int | None = None) -> Grammar:
        from llguidance import LLMatcher

        if not isinstance(schema, Mapping):
            raise InvalidTypeError(f"json_schema is {type(schema).__name__}; it must be a dict")
        try:
            text = json.dumps(dict(schema))
            if len(text) > MAX_SCHEMA_BYTES:
                raise ValueError(f"it has {len(text)} bytes, and the limit is {MAX_SCHEMA_BYTES}")
            matcher = LLMatcher(self._tokens, LLMatcher.grammar_from_json_schema(text, _ONE_LINE), log_level=0)
            if matcher.is_error():
                raise ValueError(_first_line(matcher.get_error()))
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidValueError(f"the JSON schema cannot be used: {error}") from None
        return Grammar(matcher, self._ends, after)


def _first_line(message: str) -> str:
    return message.strip().partition("\n")[0][:300]
