"""What a client asks for, whichever API it has used."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilewave.chat.messages import Message
from tilewave.chat.reply import Tool

MAX_CHOICES = 64  # `n` times the prompts
MAX_MESSAGES = 4096
MAX_TOOLS = 512


class Format(NamedTuple):
    schema: Mapping[str, Any]
    strict: bool = False  # whether a keyword that decoding cannot enforce is refused


@dataclass(frozen=True, kw_only=True)
class Chat:
    messages: Sequence[Message]  # in the form of OpenAI's chat completions
    tools: Sequence[Tool] = ()
    forced: Sequence[str] = ()  # the tools of which the reply must call one
    one_call: bool = False
    streams_calls: bool = False  # whether the client can tell an unfinished call from a complete one
    template_args: Mapping[str, Any] = field(default_factory=dict)
    default_args: Mapping[str, Any] = field(default_factory=dict)  # which the server's flags override
    effort: str | None = None
    thinking_budget: int | None = None


@dataclass(frozen=True, kw_only=True)
class Query:
    prompts: Chat | Sequence[str | list[int]]
    sampling: Mapping[str, Any] = field(default_factory=dict)  # fields of `SamplingOptions`, as far as it gives them
    max_tokens: int | None = None  # None fills the context
    copies: int = 1  # replies to each prompt
    format: Format | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    ignore_eos: bool = False
    top_logprobs: int | None = None
    echo: bool = False
    cache_prompt: bool = True
    cache_salt: str = ""
    stream: bool = False
    embeds: bool = False  # in place of replies
