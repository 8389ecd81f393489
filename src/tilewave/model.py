"""A loaded model: logits, embeddings, and generation for one prompt or a batch, as clients of the engine."""

import threading
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Self, cast, overload

import torch
from torch import Tensor
from torch.nn.functional import normalize

from tilewave.chat.messages import Message, history_of, is_chat
from tilewave.checkpoints.tokenizer import Tokenizer
from tilewave.engine.core import Engine
from tilewave.engine.driver import Driver
from tilewave.engine.request import Event, FinishReason, Request
from tilewave.engine.requester import Abilities, Requester, listed
from tilewave.engine.runner import Runner
from tilewave.engine.sampling_options import SamplingOptions
from tilewave.errors import InvalidTypeError, InvalidValueError
from tilewave.runtime.keywords import keywords_of
from tilewave.runtime.memory import allocating, release_unused
from tilewave.vision.encoder import Encoder
from tilewave.vision.prompts import spans_of

Prompt = str | Sequence[Message] | Sequence[int]


@dataclass
class Statistics:
    """What a call of `generate` or `stream` did."""

    backend: str = ""
    prompt_tokens: int = 0  # those computed
    cached_tokens: int = 0  # those that the prefix cache held
    prompt_seconds: float = 0.0
    generated_tokens: int = 0  # those fed back: the first token of a reply comes with the prompt
    generation_seconds: float = 0.0
    warm_up_seconds: float = 0.0  # growing the KV cache, compiling kernels and capturing CUDA graphs
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those
    context_full: bool = False
    finish_reasons: list[FinishReason | None] = field(default_factory=list)  # one for each prompt

    @property
    def finish_reason(self) -> FinishReason | None:
        """That of the only prompt, or of a batch's last."""
        return self.finish_reasons[-1] if self.finish_reasons else None


class Model:
    """Made by `tw.load`. Any number of threads may call it at once, and their requests share its steps."""

    def __init__(
        self, engine: Engine, tokenizer: Tokenizer, abilities: Abilities | None = None, placement: str = ""
    ) -> None:
        self.placement = placement  # in words, if some weights lie in host memory
        self.context = engine.runner.limits.context
        self.device = engine.runner.device
        self.dtype = engine.runner.dtype
        self._driver = Driver(engine)
        self._tokenizer = tokenizer
        self._requester = Requester(tokenizer, self._runner.vocabulary, engine.runner.limits, abilities or Abilities())
        self._attention_backend = ""
        self._latest = Statistics()
        self._thread_local = threading.local()

    @property
    def has_chat_template(self) -> bool:
        return self._tokenizer.has_chat_template

    @property
    def statistics(self) -> Statistics:
        """Of this thread's last call; or of any thread's, if this one has made none."""
        return getattr(self._thread_local, "statistics", self._latest)

    def tokenize(
        self,
        prompt: Prompt,
        *,
        special: bool = True,
        tools: Sequence[Any] | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Just what `generate` would feed. `special=False` adds no start token to a string.

        The list keeps a chat's images, but a copy or a slice of it does not.
        """
        given = listed(prompt)
        if is_chat(given):
            return self._requester.chat_tokens(history_of(given), tools, template_args)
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

    def logits(self, token_ids: Sequence[int], *, images: Sequence[Any] = ()) -> Tensor:
        """Float32 [T, vocabulary]: row t scores the token that follows the first t + 1.

        The `images` fill the runs of placeholder tokens, in order.
        """
        self._requester.expect_head()
        tokens = self._requester.within_context(self._requester.token_ids(token_ids, "token_ids"), "token_ids")
        tokens = self._requester.with_images(tokens, images)
        shape = len(tokens), self._runner.vocabulary
        with allocating(f"scoring {len(tokens)} tokens", 4 * shape[0] * shape[1], self.device, "use fewer tokens"):
            out = torch.empty(shape, dtype=torch.float32, device=self.device)
        if tokens:
            with self._driver.running([Request(tokens, keep_logits=True, spans=spans_of(tokens))]) as events:
                for event in events:
                    if _copy_logits(event, out) == len(tokens):
                        break
        return out

    def embed(self, texts: str | Sequence[str]) -> Tensor:
        """Float32 [N, width] on the CPU, of unit length, from a model that declares its pooling."""
        given = [texts] if isinstance(texts, str) else listed(texts)
        if not isinstance(given, list | tuple) or not all(isinstance(text, str) for text in given):
            raise InvalidTypeError("texts must be a string or a list of strings")
        if not given:
            raise InvalidValueError("texts is empty")
        requests = list(map(self._requester.for_embedding, given))
        with self._driver.running(requests) as events:
            pooled = {event.request: event.request.pooled for event in events}
        return normalize(torch.stack([cast(Tensor, pooled[request]) for request in requests]))

    @overload
    def generate(self, prompt: Prompt, **options: Any) -> str: ...
    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Any) -> list[str]: ...
    @keywords_of(SamplingOptions)
    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        tools: Sequence[Any] | None = None,
        template_args: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> str | list[str]:
        """The text that follows a string or token ids, or the reply to chat messages. A list of prompts gives a list.

        A reply ends at a stop token, before a `stop` string, after `max_new_tokens`, or when the context is full.
        """
        given, sampling = listed(prompt), SamplingOptions(**options)
        batched = isinstance(given, list | tuple) and not is_chat(given) and not _are_token_ids(given)
        prompts = [
            self.tokenize(one, tools=tools, template_args=template_args) for one in (given if batched else [given])
        ]
        requests = self._requester.requests(prompts, sampling)
        pieces: dict[Request, list[str]] = {request: [] for request in requests}
        with closing(self._events(requests, sampling.max_new_tokens)) as events:
            for event in events:
                pieces[event.request].append(event.text)
        texts = list(map("".join, pieces.values()))
        return texts if batched else texts[0]

    @keywords_of(SamplingOptions)
    def stream(
        self,
        prompt: Prompt,
        *,
        tools: Sequence[Any] | None = None,
        template_args: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Iterator[str]:
        """As `generate` for one prompt, but yields the text as it comes. Closing the iterator aborts the reply."""
        sampling = SamplingOptions(**options)
        tokens = self.tokenize(prompt, tools=tools, template_args=template_args)
        return _texts(self._events(self._requester.requests([tokens], sampling), sampling.max_new_tokens))

    def close(self) -> None:
        """Give the model's memory back. Replies that are under way fail, and so do later calls."""
        self._driver.close()
        if isinstance(self._requester.encoder, Encoder):
            self._requester.encoder.close()
        release_unused(self.device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _runner(self) -> Runner:
        return self._driver.engine.runner

    def _events(self, requests: list[Request], budget: int) -> Generator[Event, None, None]:
        """Run the requests, and keep the statistics."""
        statistics = self._thread_local.statistics = self._latest = Statistics(finish_reasons=[None] * len(requests))
        if not requests or not budget:
            statistics.finish_reasons = ["length"] * len(requests)
            return
        statistics.backend = self._attention_backend = self._attention_backend or self._runner.attention_backend()
        numbers = {request: number for number, request in enumerate(requests)}
        prompting = set(requests)
        last_time, last_warm_up = time.perf_counter(), self._runner.warm_up_seconds
        try:
            with self._driver.running(requests) as events:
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
                    statistics.context_full |= event.finish_reason == "length" and request.generated < budget
                    yield event
        finally:
            statistics.drafted_tokens = sum(request.drafted_tokens for request in requests)
            statistics.accepted_tokens = sum(request.accepted_tokens for request in requests)
            statistics.finish_reasons = [reason or "abort" for reason in statistics.finish_reasons]


def parts_of(model: Model) -> tuple[Driver, Requester]:
    """For a client that makes its own requests."""
    return model._driver, model._requester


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
