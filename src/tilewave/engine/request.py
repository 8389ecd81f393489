"""A sequence in the engine, and what the engine says about it."""

from array import array
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor

from tilewave.engine.grammar import Grammar
from tilewave.engine.reply import Reply
from tilewave.runtime.arguments import integer, number, positive

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True)
class Sampling:
    """The penalties come first, and then the temperature, top-k, top-p and min-p, as in transformers."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    repeat: int = 0  # of the same prompt and seed within one batch; each gets another reply

    def __post_init__(self) -> None:
        number("temperature", self.temperature, least=0)
        integer("top_k", self.top_k, least=0)
        number("top_p", self.top_p, least=0, most=1)
        number("min_p", self.min_p, least=0, most=1)
        positive("repetition_penalty", self.repetition_penalty)
        number("presence_penalty", self.presence_penalty)
        number("frequency_penalty", self.frequency_penalty)
        if self.seed is not None:
            integer("seed", self.seed, least=0, most=2**63)

    @property
    def penalizes(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0


@dataclass(eq=False)
class Request:
    """With no `sampling` it generates nothing: its client may append tokens, and ends it by aborting."""

    tokens: list[int]  # the prompt, and then the reply as far as the host knows it
    sampling: Sampling | None = None
    max_new_tokens: int = 0
    stop_tokens: frozenset[int] = frozenset()
    reply: Reply | None = None
    keep_logits: bool = False  # of every token
    grammar: Grammar | None = None
    top_logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one

    # The rest is the engine's.
    prompt_length: int = field(init=False)
    computed: int = 0  # tokens that the cache holds, or will once the steps under way end
    awaited: int = 0  # tokens that a step under way is sampling
    row: int = 0  # the request's place in the latest such step
    pages: "array[int]" = field(default_factory=lambda: array("i"))  # which copies into a table at once
    window_pages: "array[int]" = field(default_factory=lambda: array("i"))  # those before its window are stale
    state: int = -1  # the slot of its recurrent layers' states
    digests: list[bytes] = field(default_factory=list)  # of its full pages
    slot: int = -1  # while it runs, a number that no other running request has
    cached_tokens: int | None = None  # of the prompt, found in the prefix cache when it first ran
    finish_reason: FinishReason | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def length(self) -> int:
        return len(self.tokens) + self.awaited

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def uncomputed(self) -> int:
        """The tokens that steps have yet to take. A reply's last token is never fed back."""
        if self.sampling and self.generated + self.awaited >= self.max_new_tokens:
            return 0
        return self.length - self.computed

    def append(self, token: int) -> str:
        """Take a sampled token, and decide whether it is the last. Returns the text that is now final."""
        self.tokens.append(token)
        text = self.reply.add(token) if self.reply and token not in self.stop_tokens else ""
        if token in self.stop_tokens or (self.reply and self.reply.stopped):
            self.finish_reason = "stop"
        elif self.generated >= self.max_new_tokens:
            self.finish_reason = "length"
        if self.finish_reason and self.reply:
            text += self.reply.end()
        return text


class Chunk(NamedTuple):
    """The tokens of one request in one step."""

    request: Request
    start: int
    end: int
    samples: bool  # whether it reaches the request's end, and a token is to follow


class Logprobs(NamedTuple):
    chosen: float
    top: list[tuple[int, float]]


class Event(NamedTuple):
    """What a step did for a request."""

    request: Request
    time: float  # by `time.perf_counter`
    token: int | None = None
    text: str = ""
    finish_reason: FinishReason | None = None
    logits: Tensor | None = None  # with `keep_logits`: of the tokens from `position` on
    position: int = 0
    error: BaseException | None = None
    logprobs: Logprobs | None = None
