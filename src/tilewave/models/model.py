"""A loaded model: logits, and generation for one prompt or a batch."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tilewave.errors import InvalidTypeError, InvalidValueError
from tilewave.models.memory import allocating
from tilewave.models.sampling import Sampler
from tilewave.models.text import Prompt, Tokenizer, is_chat
from tilewave.runtime.arguments import integer

if TYPE_CHECKING:
    from tilewave.models.engine import Native
    from tilewave.models.foreign import Foreign


@dataclass
class Statistics:
    """What a call of `generate` or `stream` did."""

    backend: str = ""
    prompt_tokens: int = 0  # those computed: a prefix that the cache still held is not counted
    prompt_seconds: float = 0.0
    generated_tokens: int = 0  # those fed back: the first token of a reply comes with the prompt
    generation_seconds: float = 0.0
    warm_up_seconds: float = 0.0  # allocating the cache, compiling kernels and capturing the graph
    context_full: bool = False


class Model:
    """Made by `tw.load`."""

    def __init__(self, network: "Native | Foreign", tokenizer: Tokenizer, context: int) -> None:
        self._network, self._tokenizer = network, tokenizer
        self._idle: Any = None  # the last single sequence, whose prefix the next turn of a chat shares
        self.context = context
        self.device, self.dtype = network.device, network.dtype
        self.statistics = Statistics()

    @property
    def has_chat_template(self) -> bool:
        return self._tokenizer.has_chat_template

    def logits(self, token_ids: Sequence[int]) -> Tensor:
        """Float32 [T, vocabulary]: row t scores the token that follows the first t + 1."""
        tokens = self._checked(token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids, "token_ids")
        if not tokens:
            return torch.empty(0, self._network.vocabulary, device=self.device, dtype=torch.float32)
        with self._computing():
            return self._network.logits(tokens)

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
    ) -> Any:
        """The text that follows a string, or the reply to a list of chat messages. A list of either gives a list.

        A reply ends at a stop token, after `max_new_tokens`, or when the context is full.
        """
        batched = isinstance(prompt, list | tuple) and not is_chat(prompt)
        prompts = [self._encode(one) for one in (prompt if batched else [prompt])]
        steps = list(self._steps(prompts, _budget(max_new_tokens), Sampler(temperature, top_k, top_p, min_p, seed)))
        replies = [[token for step in steps if (token := step[b]) is not None] for b in range(len(prompts))]
        texts = [self._tokenizer.decode(reply, own) for reply, own in zip(replies, prompts, strict=True)]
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
    ) -> Iterator[str]:
        """As `generate` for one prompt, but yields the text as it comes."""
        tokens = self._encode(prompt)
        steps = self._steps([tokens], _budget(max_new_tokens), Sampler(temperature, top_k, top_p, min_p, seed))
        return self._tokenizer.pieces((token for (token,) in steps if token is not None), tokens)

    def _encode(self, prompt: Any) -> list[int]:
        return self._checked(self._tokenizer.encode(prompt), "prompt")

    def _checked(self, tokens: Any, name: str) -> list[int]:
        if not isinstance(tokens, Sequence) or isinstance(tokens, str):
            raise InvalidTypeError(f"{name} is {type(tokens).__name__}; it must be a list of integers")
        if len(tokens) > self.context:
            raise InvalidValueError(
                f"{name} has {len(tokens)} tokens, and the context holds {self.context}; shorten it or raise that"
            )
        last = self._network.vocabulary - 1
        return [integer(f"a token in {name}", token, least=0, most=last) for token in tokens]

    def _computing(self) -> AbstractContextManager[None]:
        return allocating("a pass of the model", 0, self.device, "use fewer or shorter prompts")

    def _engine_for(self, prompts: list[list[int]], limits: list[int]) -> Any:
        """An engine, which keeps what its cache holds if the prompt continues that."""
        engine, self._idle = self._network.engine(limits, self._idle), None
        held, prompt = engine.tokens[0], prompts[0]
        # Keys round differently in other chunks, so a repeat starts afresh to give the same text.
        if held != prompt[: len(held)] or len(held) == len(prompt):
            held.clear()
        return engine

    def _steps(self, prompts: list[list[int]], budget: int, sample: Sampler) -> Iterator[list[int | None]]:
        """Each sequence's next token, or None once it has ended."""
        statistics = self.statistics = Statistics()
        if not prompts or not budget:
            return
        limits = [min(len(prompt) + budget - 1, self.context) for prompt in prompts]  # the last token is not fed back
        engine, stop = self._engine_for(prompts, limits), self._tokenizer.stop_tokens
        new = [prompt[len(held) :] for prompt, held in zip(prompts, engine.tokens, strict=True)]
        with self._computing():
            started = time.perf_counter()
            engine.warm_up(new)
            statistics.warm_up_seconds, statistics.backend = time.perf_counter() - started, engine.backend()
            started = time.perf_counter()
            chosen = sample(engine.last_logits(new)).tolist()
            statistics.prompt_tokens, statistics.prompt_seconds = sum(map(len, new)), time.perf_counter() - started

        tokens = [None if token in stop else token for token in chosen]
        while True:
            yield tokens
            full = [len(held) == limit for held, limit in zip(engine.tokens, limits, strict=True)]
            statistics.context_full |= any(
                token is not None and ended and limit < len(prompt) + budget - 1
                for token, ended, limit, prompt in zip(tokens, full, limits, prompts, strict=True)
            )
            tokens = [None if ended else token for token, ended in zip(tokens, full, strict=True)]
            if all(token is None for token in tokens):
                break
            started = time.perf_counter()
            with self._computing():
                chosen = sample(engine.decode(tokens)).tolist()
            statistics.generated_tokens += sum(token is not None for token in tokens)
            statistics.generation_seconds += time.perf_counter() - started
            tokens = [
                None if old is None or token in stop else token for old, token in zip(tokens, chosen, strict=True)
            ]
        self._idle = engine if len(prompts) == 1 else None


def _budget(max_new_tokens: Any) -> int:
    return integer("max_new_tokens", max_new_tokens, least=0)
