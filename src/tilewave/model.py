"""A loaded model: logits, and generation for one prompt or a batch, as clients of the engine."""

import threading
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, TypedDict, Unpack, overload

import torch
from torch import Tensor

from tilewave.checkpoints.chat import Message, is_chat
from tilewave.checkpoints.tokenizer import Tokenizer
from tilewave.engine.core import Engine
from tilewave.engine.grammar import Grammar
from tilewave.engine.request import Event, FinishReason, Request, Sampling
from tilewave.engine.requester import Requester, listed
from tilewave.engine.shared import SharedEngine
from tilewave.errors import InvalidTypeError, InvalidValueError
from tilewave.runtime.memory import allocating

Prompt = str | Sequence[Message] | Sequence[int]


class Options(TypedDict, total=False):
    """The keywords of `generate`, for its overloads."""

    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    stop: str | Sequence[str] | None
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    tools: Sequence[Any] | None
    template_args: Mapping[str, Any] | None
    json_schema: Mapping[str, Any] | None


@dataclass
class Statistics:
    """What a call of `generate` or `stream` did."""

    backend: str = ""
    prompt_tokens: int = 0  # those computed
    cached_tokens: int = 0  # those that the prefix cache held
    prompt_seconds: float = 0.0
    generated_tokens: int = 0  # those fed back: the first token of a reply comes with the prompt
    generation_seconds: float = 0.0
    warm_up_seconds: float = 0.0  # growing the cache, compiling kernels and capturing graphs
    context_full: bool = False
    finish_reasons: list[FinishReason | None] = field(default_factory=list)  # one for each prompt

    @property
    def finish_reason(self) -> FinishReason | None:
        """That of the only prompt, or of a batch's last."""
        return self.finish_reasons[-1] if self.finish_reasons else None


class Model:
    """Made by `tw.load`. Any number of threads may call it at once, and their requests share its steps."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer) -> None:
        self.context = engine.runner.limits.context
        self.device = engine.runner.device
        self.dtype = engine.runner.dtype
        self._runner = engine.runner
        self._engine = SharedEngine(engine)
        self._tokenizer = tokenizer
        self._requester = Requester(tokenizer, self._runner.vocabulary, self.context)
        self._attention_backend = ""
        self._latest = Statistics()
        self._own = threading.local()

    @property
    def has_chat_template(self) -> bool:
        return self._tokenizer.has_chat_template

    @property
    def statistics(self) -> Statistics:
        """Of this thread's last call; or of any thread's, if this one has made none."""
        return getattr(self._own, "statistics", self._latest)

    def tokenize(
        self,
        prompt: Prompt,
        *,
        special: bool = True,
        tools: Sequence[Any] | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Just what `generate` would feed. `special=False` adds no start token to a string."""
        given = listed(prompt)
        if is_chat(given):
            return self._tokenizer.encode_chat(given, tools, template_args)
        if tools or template_args:
            raise InvalidValueError("tools and template_args go to the chat template, so prompt must be chat messages")
        if isinstance(given, str):
            return self._tokenizer.encode(given, special=special)
        if not _are_token_ids(given):
            kind = type(prompt).__name__
            raise InvalidTypeError(f"prompt is {kind}; it must be a string, a list of chat messages or of token ids")
        return self._requester.token_ids(given, "prompt")

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """The inverse of `tokenize`: control tokens are spelled out, but not the start token that a string gets."""
        return self._tokenizer.decode(self._requester.token_ids(token_ids, "token_ids"))

    def logits(self, token_ids: Sequence[int]) -> Tensor:
        """Float32 [T, vocabulary]: row t scores the token that follows the first t + 1."""
        tokens = self._requester.within_context(self._requester.token_ids(token_ids, "token_ids"), "token_ids")
        shape = len(tokens), self._runner.vocabulary
        with allocating(f"scoring {len(tokens)} tokens", 4 * shape[0] * shape[1], self.device, "use fewer tokens"):
            out = torch.empty(shape, dtype=torch.float32, device=self.device)
        if tokens:
            with self._engine.running([Request(tokens, keep_logits=True)]) as events:
                for event in events:
                    if _copy_logits(event, out) == len(tokens):
                        break
        return out

    @overload
    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Unpack[Options]) -> list[str]: ...
    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = (),
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        tools: Sequence[Any] | None = None,
        template_args: Mapping[str, Any] | None = None,
        json_schema: Mapping[str, Any] | None = None,
    ) -> str | list[str]:
        """The text that follows a string or token ids, or the reply to chat messages. A list of prompts gives a list.

        A reply ends at a stop token, before a `stop` string, after `max_new_tokens`, or when the context is full.
        """
        given = listed(prompt)
        batched = isinstance(given, list | tuple) and not is_chat(given) and not _are_token_ids(given)
        rules = Sampling(
            temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty, seed
        )
        prompts = [
            self.tokenize(one, tools=tools, template_args=template_args) for one in (given if batched else [given])
        ]
        requests = self._requester.requests(prompts, rules, max_new_tokens, stop, grammar=self._grammar(json_schema))
        pieces: dict[Request, list[str]] = {request: [] for request in requests}
        with closing(self._events(requests, max_new_tokens)) as events:
            for event in events:
                pieces[event.request].append(event.text)
        texts = ["".join(own) for own in pieces.values()]
        return texts if batched else texts[0]

    def stream(
        self,
        prompt: Prompt,
        *,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = (),
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        tools: Sequence[Any] | None = None,
        template_args: Mapping[str, Any] | None = None,
        json_schema: Mapping[str, Any] | None = None,
    ) -> Iterator[str]:
        """As `generate` for one prompt, but yields the text as it comes. Closing the iterator aborts the reply."""
        rules = Sampling(
            temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty, seed
        )
        tokens = self.tokenize(prompt, tools=tools, template_args=template_args)
        requests = self._requester.requests([tokens], rules, max_new_tokens, stop, grammar=self._grammar(json_schema))
        return _texts(self._events(requests, max_new_tokens))

    def _grammar(self, schema: Mapping[str, Any] | None) -> Grammar | None:
        return None if schema is None else self._requester.grammars.compile(schema)

    def _events(self, requests: list[Request], budget: int) -> Generator[Event, None, None]:
        """Run the requests, and keep the statistics."""
        statistics = self._own.statistics = self._latest = Statistics(finish_reasons=[None] * len(requests))
        if not requests or not budget:
            statistics.finish_reasons = ["length"] * len(requests)
            return
        statistics.backend = self._attention_backend = self._attention_backend or self._runner.attention_backend()
        numbers = {request: number for number, request in enumerate(requests)}
        prompting = set(requests)
        last_time, last_warm_up = time.perf_counter(), self._runner.warm_up_seconds
        try:
            with self._engine.running(requests) as events:
                for event in events:
                    request = event.request
                    warm_up = min(self._runner.warm_up_seconds - last_warm_up, max(event.time - last_time, 0))
                    seconds = max(event.time - last_time - warm_up, 0)
                    last_time, last_warm_up = event.time, last_warm_up + warm_up
                    statistics.warm_up_seconds += warm_up
                    if prompting:
                        statistics.prompt_seconds += seconds
                    else:
                        statistics.generation_seconds += seconds
                    if request in prompting:
                        prompting.remove(request)
                        statistics.cached_tokens += request.cached_tokens or 0
                        statistics.prompt_tokens += request.prompt_length - (request.cached_tokens or 0)
                    else:
                        statistics.generated_tokens += 1
                    statistics.finish_reasons[numbers[request]] = event.finish_reason
                    statistics.context_full |= event.finish_reason == "length" and request.max_new_tokens < budget
                    yield event
        finally:
            statistics.finish_reasons = [reason or "abort" for reason in statistics.finish_reasons]


def parts_of(model: Model) -> tuple[Engine, Requester]:
    """For a client that steps the engine itself, and so must not call `generate`."""
    return model._engine.engine, model._requester


def _texts(events: Generator[Event, None, None]) -> Iterator[str]:
    with closing(events):  # at once, and not when the garbage collector comes to it
        for event in events:
            if event.text:
                yield event.text


def _are_token_ids(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple | range) and len(prompt) > 0 and isinstance(prompt[0], Integral)


def _copy_logits(event: Event, out: Tensor) -> int:
    """Returns the row after the last that was copied."""
    assert event.logits is not None
    if out.is_cuda:  # they were allocated for the engine's stream, which must not reuse them before this copy
        event.logits.record_stream(torch.cuda.current_stream(out.device))
    end = event.position + len(event.logits)
    out[event.position : end] = event.logits
    return end
