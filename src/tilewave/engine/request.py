"""A sequence in the engine, and what the engine says about it."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor

from tilewave.checkpoints.pooling import Mode
from tilewave.engine.detokenizer import Detokenizer
from tilewave.engine.grammar import Constraint
from tilewave.engine.sampling_options import SamplingOptions
from tilewave.layers.cache import PAGE_SIZE
from tilewave.vision.prompts import Span

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(eq=False)
class Request:
    """It may want a reply, logits, both, or an embedding. One for logits alone runs until it is aborted."""

    tokens: list[int]  # the prompt, and then the reply as far as the host knows it
    sampling: SamplingOptions | None = None
    stop_tokens: frozenset[int] = frozenset()
    detokenizer: Detokenizer | None = None
    keep_logits: bool = False  # of every token
    scores_prompt: bool = False  # with `keep_logits`: its events have log probabilities in place of those
    constraint: Constraint | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one
    repeat: int = 0  # of the same prompt and seed within one batch; each gets another reply
    message_ends: Sequence[int] = ()  # positions in the prompt, where checkpoints are most useful
    cache_salt: bytes = b""  # requests share a prefix only if this is the same
    writes_prefix_cache: bool = True
    spans: Sequence[Span] = ()  # of its images
    pooling: Mode | None = None  # for an embedding

    # The rest is the engine's. While a step with drafts is under way, the host knows only bounds.
    prompt_length: int = field(init=False)
    confirmed: int = 0  # tokens that the KV cache holds, or will once the steps under way end: at least these,
    scheduled: int = 0  # and at most these
    in_flight: int = 0  # the most tokens that the steps under way may add to the reply
    row: int = -1  # in the sequence table, while it runs
    is_new: bool = False  # whether no chunk of it has been scheduled since it took that row
    is_decoding: bool = False  # whether that row holds its next token
    pages: "array[int]" = field(default_factory=lambda: array("i"))  # which copies to the step's inputs at once
    window_pages: "array[int]" = field(default_factory=lambda: array("i"))
    first_window_page: int = 0  # the place of `window_pages[0]` among all its pages
    state: int = -1  # the block of its recurrent states
    block_hashes: list[bytes] = field(default_factory=list)  # of its first full pages
    published: int = 0  # pages that the prefix cache has been offered
    checkpoints: Sequence[int] = ()
    failed_allocations: int = 0  # while it ran alone, since its last token
    cached_tokens: int | None = None  # of the prompt, found in the prefix cache when it first ran
    constrained: int = 0  # tokens of the reply that the constraint has taken
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    pooled: Tensor | None = None  # float32 on the host: its embedding, times some factor
    finish_reason: FinishReason | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def reads_prefix_cache(self) -> bool:
        return self.writes_prefix_cache and not self.keep_logits

    @property
    def length(self) -> int:
        """The most that it can be once the steps under way end."""
        return len(self.tokens) + self.in_flight

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def allowance(self) -> int:
        """The tokens that further steps can add to the reply, whatever the steps under way do."""
        return self.sampling.max_new_tokens - self.generated - self.in_flight if self.sampling else 0

    @property
    def unscheduled(self) -> int:
        """The tokens that steps have yet to take. A reply's last token is never fed back."""
        return 0 if self.sampling and self.allowance <= 0 else self.length - self.scheduled

    def shift_at(self, position: int) -> int:
        """Of the RoPE position of text."""
        return next((span.shift for span in reversed(self.spans) if span.end <= position), 0)

    def is_near_image(self, start: int, end: int) -> bool:
        """Whether those tokens, or a block of tokens that they belong to, may have a part of one."""
        return any(span.start < end and start < span.end + PAGE_SIZE for span in self.spans)

    def span_cut_at(self, end: int) -> Span | None:
        """If a chunk cannot end there, since an image's tokens see its later ones."""
        cut = next((span for span in self.spans if span.start < end < span.end), None)
        return cut if cut and cut.picture.encoder.tower.two_way else None

    def append(self, token: int) -> str:
        """Take a sampled token, and decide whether it is the last. Returns the text that is now final."""
        assert self.sampling
        self.tokens.append(token)
        self.failed_allocations = 0
        if self.constraint and self.constrained < self.generated:
            self.constrain(token)
        detokenizer = self.detokenizer
        text = detokenizer.add(token) if detokenizer and token not in self.stop_tokens else ""
        if token in self.stop_tokens or (detokenizer and detokenizer.stop_string):
            self.finish_reason = "stop"
        elif self.generated >= self.sampling.max_new_tokens:
            self.finish_reason = "length"
        if self.finish_reason and detokenizer:
            text += detokenizer.end()
        return text

    def constrain(self, token: int) -> None:
        assert self.constraint
        self.constraint.advance(token)
        self.constrained += 1


class Chunk(NamedTuple):
    """The tokens of one request in one step."""

    request: Request
    start: int
    end: int
    samples: bool  # whether it reaches the request's end, and a token is to follow
    in_table: bool = False  # whether its tokens and its true start are in the sequence table
    drafts: int = 0  # its last tokens, which may be rejected
    slack: int = 0  # the drafts of the step before, by which it may start and end earlier
    is_first: bool = False  # since the request took its row


class Logprobs(NamedTuple):
    chosen: float
    top: list[tuple[int, float]]


class Event(NamedTuple):
    """One token of a request's reply, some of its logits, or its failure."""

    request: Request
    time: float  # by `time.perf_counter`
    token: int | None = None
    text: str = ""
    finish_reason: FinishReason | None = None
    logits: Tensor | None = None  # with `keep_logits`: of the tokens from `position` on
    position: int = 0
    error: BaseException | None = None
    logprobs: Logprobs | None = None
    prompt_logprobs: Sequence[Logprobs] = ()  # with `scores_prompt`: of the tokens after `position`
