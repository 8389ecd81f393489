"""A reply as blocks of reasoning, text and tool calls. Every API writes its response from these."""

import secrets
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tilewave.chat.parser import ReplyParser
from tilewave.chat.parts import CallArguments, CallBegun, CallEnded, Part, Reasoning, Text
from tilewave.engine.request import Event, Logprobs, Request

Finish = Literal["stop", "length", "tool_calls"]

_ID_LENGTH = 9  # Mistral's models know no other, and only letters and digits


@dataclass(eq=False)
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    name: str = ""  # of the tool
    text: str = ""  # for a call, its arguments as JSON
    is_complete: bool = True  # a streamed call is not, if it broke off

    def __post_init__(self) -> None:
        self.id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))


class Change(NamedTuple):
    block: Block
    what: Literal["opened", "grew", "closed"]
    text: str = ""


class Scored(NamedTuple):
    token: int
    logprobs: Logprobs | None  # a prompt's first token has none


class Update(NamedTuple):
    """What some of the engine's events have added to a reply."""

    reply: "Reply"
    changes: list[Change]
    scored: list[Scored]


class Reply:
    def __init__(
        self, index: int, request: Request, parser: ReplyParser | None, echo: str = "", is_empty: bool = False
    ) -> None:
        """With `is_empty`, only the prompt is wanted, and the one token that the engine gives is dropped."""
        self.index = index
        self.request = request
        self.blocks: list[Block] = []
        self.scored: list[Scored] = []
        self.tokens = 0
        self.reasoning_tokens = 0
        self.finish: Finish | None = None
        self._parser = parser
        self._unsent: list[Part] = [Text(echo)] if echo else []
        self._is_empty = is_empty
        self._open: Block | None = None

    @property
    def stop_string(self) -> str | None:
        detokenizer = self.request.detokenizer
        return detokenizer.stop_string if detokenizer and self.finish == "stop" else None

    def text_of(self, kind: str) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    def add(self, events: Sequence[Event]) -> Update:
        already = len(self.scored)
        for event in events:
            self._score(event)
        sampled = [] if self._is_empty else [event for event in events if event.token is not None]
        parts, self._unsent = self._unsent, []
        parts += self._parts(sampled)
        if reason := events[-1].finish_reason:
            self.finish = "length" if reason == "length" or self._is_empty else "stop"
        if self._parser:
            parts += self._end_if_over(self._parser)
        changes = [change for part in parts for change in self._apply(part)]
        return Update(self, [*changes, *self._close()] if self.finish else changes, self.scored[already:])

    def _score(self, event: Event) -> None:
        request = self.request
        if request.scores_prompt and not self.scored:
            self.scored.append(Scored(request.tokens[0], None))
        for position, logprobs in enumerate(event.prompt_logprobs, event.position + 1):
            if position == len(self.scored):  # a request that was preempted gives some twice
                self.scored.append(Scored(request.tokens[position], logprobs))
        # Those who score a prompt drop the last entry, so there it must be the sampled token's.
        is_shown = not self._is_empty and (request.scores_prompt or event.token not in request.stop_tokens)
        if event.logprobs and event.token is not None and is_shown:
            self.scored.append(Scored(event.token, event.logprobs))

    def _parts(self, events: Sequence[Event]) -> list[Part]:
        """Neighbours of one kind are joined."""
        parts: list[Part] = []
        for event in events:
            self.tokens += 1
            for part in self._parser.feed(event.text) if self._parser else [Text(event.text)] if event.text else []:
                if isinstance(part, Reasoning):
                    self.reasoning_tokens = self.tokens
                if (
                    parts
                    and isinstance(part, Text | Reasoning | CallArguments)
                    and isinstance(last := parts[-1], type(part))
                ):
                    parts[-1] = type(part)(last.text + part.text)
                else:
                    parts.append(part)
        return parts

    def _end_if_over(self, parser: ReplyParser) -> list[Part]:
        parts = []
        if parser.is_done:
            self.finish = "stop"
        elif self.finish:
            parts += parser.end(is_cut=self.finish == "length" or self.stop_string is not None)
        if self.finish and parser.has_abandoned_call:
            self.finish = "length"
        elif self.finish == "stop" and parser.calls:
            self.finish = "tool_calls"
        return parts

    def _apply(self, part: Part) -> Iterator[Change]:
        if isinstance(part, CallEnded):
            assert self._open
            self._open.is_complete = part.is_complete
            yield from self._close()
        elif isinstance(part, CallBegun):
            yield from self._begin(Block("call", len(self.blocks), part.name))
        else:
            kind: Literal["reasoning", "text"] = "reasoning" if isinstance(part, Reasoning) else "text"
            if not isinstance(part, CallArguments) and not (self._open and self._open.kind == kind):
                yield from self._begin(Block(kind, len(self.blocks)))
            assert self._open
            self._open.text += part.text
            yield Change(self._open, "grew", part.text)

    def _begin(self, block: Block) -> Iterator[Change]:
        yield from self._close()
        self.blocks.append(block)
        self._open = block
        yield Change(block, "opened")

    def _close(self) -> Iterator[Change]:
        if block := self._open:
            self._open = None
            yield Change(block, "closed")


class Usage(NamedTuple):
    prompt: int = 0  # tokens
    cached: int = 0  # among those
    generated: int = 0

    @classmethod
    def of(cls, replies: Sequence[Reply], copies: int) -> "Usage":
        prompts = [reply.request for reply in replies[::copies]]
        cached = sum(request.cached_tokens or 0 for request in prompts)
        return cls(sum(request.prompt_length for request in prompts), cached, sum(reply.tokens for reply in replies))
