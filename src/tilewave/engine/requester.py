"""Checks a caller's tokens and settings against a model, and makes the engine's requests of them."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from tilewave.chat.messages import History
from tilewave.checkpoints.pooling import UNDECLARED, Pooling
from tilewave.checkpoints.tokenizer import Tokenizer
from tilewave.engine.detokenizer import Detokenizer
from tilewave.engine.grammar import Constraint, Grammars
from tilewave.engine.json_schema import enforceable
from tilewave.engine.limits import Limits
from tilewave.engine.request import Request
from tilewave.engine.sampling_options import SamplingOptions
from tilewave.errors import IgnoredWarning, InvalidTypeError, InvalidValueError, PromptTooLongError, UnsupportedError
from tilewave.runtime.arguments import integer
from tilewave.vision.encoder import Encoder, Picture
from tilewave.vision.prompts import Tokens, of_runs, of_text, spans_of


class Abilities(NamedTuple):
    """What a model can do. In place of a part that it lacks stands the reason."""

    encoder: Encoder | str = "it has no vision tower"
    pooling: Pooling | str = UNDECLARED
    has_head: bool = True


class Requester:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, limits: Limits, abilities: Abilities) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary
        self.context = limits.context
        self.encoder = abilities.encoder
        self._abilities = abilities
        self._step_tokens = limits.step_tokens

    @property
    def sees(self) -> bool:
        return not isinstance(self.encoder, str)

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.tokenizer.of_transformers, self.vocabulary, self.tokenizer.stop_tokens)

    def chat_tokens(
        self,
        chat: History,
        tools: Sequence[Any] | None,
        template_args: Mapping[str, Any] | None,
        *,
        render: Callable[..., str] | None = None,
        limit: int | None = None,
        salt: bytes = b"",
    ) -> list[int]:
        pictures = self._pictures(chat.images, limit, salt)
        image_text = pictures[0].encoder.tower.in_template if pictures else ""
        render = partial(render or self.tokenizer.template.render, arguments=template_args, image_text=image_text)
        text, encode = self.tokenizer.chat_text(chat.turns, tools, render, limit)
        tokens = of_text(text, pictures, encode, self._placeholder() or 0) if pictures else encode(text)
        return self.tokenizer.missing_start(tokens) + tokens

    def with_images(self, tokens: list[int], images: Any) -> list[int]:
        if not isinstance(images, list | tuple):
            raise InvalidTypeError(f"images is {type(images).__name__}; it must be a list")
        return of_runs(tokens, self._pictures(images, self.context), self._placeholder()) if images else tokens

    def requests(
        self,
        prompts: list[list[int]],
        options: SamplingOptions,
        *,
        constraint: Constraint | None = None,
        decode: Callable[[Sequence[int]], str] | None = None,
    ) -> list[Request]:
        self.expect_head()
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
                spans=spans_of(tokens),
            )
            requests.append(request)
            repeats[tuple(prompt)] += 1
        return requests

    def expect_head(self) -> None:
        if not self._abilities.has_head:
            raise UnsupportedError("this model gives only embeddings, since it was saved without its lm_head")

    def for_embedding(self, text: str | Sequence[int]) -> Request:
        """Token ids are taken as they are."""
        if isinstance(pooling := self._abilities.pooling, str):
            raise UnsupportedError(f"this model gives no embeddings: {pooling}")
        if not text:
            raise InvalidValueError("a text to embed is empty")
        if isinstance(text, str):
            text = [*self.tokenizer.encode(pooling.prefix + text, limit=self.context), *pooling.ending]
        if len(text) > self.context:
            raise PromptTooLongError(len(text), self.context)
        return Request(self.token_ids(text, "a text"), pooling=pooling.mode, writes_prefix_cache=False)

    def token_ids(self, tokens: Any, name: str) -> list[int]:
        tokens, last = listed(tokens), self.vocabulary - 1
        if not isinstance(tokens, Sequence) or isinstance(tokens, str):
            raise InvalidTypeError(f"{name} is {type(tokens).__name__}; it must be a list of integers")
        checked = [
            token
            if type(token) is int and 0 <= token <= last
            else integer(f"a token in {name}", token, least=0, most=last)
            for token in tokens
        ]
        if any(span.picture.encoder is not self.encoder or span.end > len(checked) for span in spans_of(tokens)):
            raise InvalidValueError(f"{name} has images, and was cut short or comes from another model")
        return Tokens(checked, spans_of(tokens)) if spans_of(tokens) else checked

    def within_context(self, tokens: list[int], name: str) -> list[int]:
        if len(tokens) > self.context:
            raise InvalidValueError(
                f"{name} has {len(tokens)} tokens, and the context holds {self.context}; "
                f"shorten the {name.replace('token_ids', 'text')}, or raise `context` (-c)"
            )
        return tokens

    def _pictures(self, images: Sequence[object], limit: int | None, salt: bytes = b"") -> list[Picture]:
        """It stops decoding once they pass the `limit` on tokens."""
        pictures: list[Picture] = []
        for image in images:
            if isinstance(self.encoder, str):
                raise UnsupportedError(f"this model cannot see images: {self.encoder}")
            pictures.append(picture := self.encoder.picture(image, salt))
            if limit and (tokens := sum(one.tokens for one in pictures)) > limit:
                raise PromptTooLongError(tokens * len(images) // len(pictures), limit, is_estimate=True)
            if self.encoder.tower.two_way and picture.tokens > self._step_tokens:
                raise UnsupportedError(
                    f"an image's {picture.tokens} tokens must run in one step, and a step has {self._step_tokens}; "
                    "raise step_tokens (-ub)"
                )
        return pictures

    def _placeholder(self) -> int | None:
        """Some vocabularies have it past the end of the embeddings."""
        assert not isinstance(self.encoder, str)
        tokens = self.tokenizer.encode(self.encoder.tower.placeholder, special=False) if self.tokenizer.has_text else []
        return tokens[0] if len(tokens) == 1 and tokens[0] < self.vocabulary else None


def listed(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values
