"""Anthropic's Messages API."""

import secrets
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import Any, Literal

from pydantic import Field

from tilewave.chat.messages import REASONING, Turn
from tilewave.server.apis import fields
from tilewave.server.apis.api import Api, Json, Verbatim, event
from tilewave.server.apis.chat import tools_for
from tilewave.server.apis.fields import Function, Objects, Record, Templated, content_of, parts_of, text_of
from tilewave.server.errors import HttpError
from tilewave.server.jobs import Jobs
from tilewave.server.queries import MAX_MESSAGES, Chat, Format
from tilewave.server.replies import Block, Reply, Update, Usage

_ERROR_KINDS = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
_ERROR_KINDS |= {413: "request_too_large", 429: "rate_limit_error", 500: "api_error", 503: "overloaded_error"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_BILLING = (
    "x-anthropic-billing-header"  # a system block that differs in each request, and would defeat the prefix cache
)


class Thinking(Record):
    type: str
    budget_tokens: int | None = Field(None, ge=0)


class ToolChoice(Record):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class OutputConfig(Record):
    effort: str | None = None
    format: fields.Schema | None = None


class Counted(Templated):
    messages: Objects = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Any = None
    tools: fields.Tools = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: fields.Schema | None = None

    def read_chat(self) -> Chat:
        """Tools that Anthropic defines, and so have no schema here, are left out.

        Its clients make a value of unfinished JSON. So a call is streamed only if the client has asked for that.
        """
        choice, thinking = self.tool_choice, self.thinking
        listed = [Function.model_validate(tool).tool for tool in self.tools if tool.get("type") in (None, "custom")]
        tools, forced = tools_for(listed, "required" if choice.type == "any" else choice.type)
        budget = thinking.budget_tokens if thinking and thinking.budget_tokens is not None else self.thinking_budget
        effort, turns = self.output_config.effort, (turn for message in self.messages for turn in _turns(message))
        return self.chat(
            [*_system(self.system), *islice(turns, MAX_MESSAGES + 1)],
            tools=tools,
            forced=[choice.name] if choice.type == "tool" else forced,
            one_call=choice.disable_parallel_tool_use,
            streams_calls=all(tool.get("eager_input_streaming") for tool in self.tools),
            default_args={"enable_thinking": thinking is not None},
            effort="none" if thinking and thinking.type == "disabled" else effort,
            thinking_budget=budget,
        )


class Body(Counted):
    max_tokens: int = Field(ge=0)


def count_tokens(body: Json, jobs: Jobs) -> Json:
    return {"input_tokens": jobs.count(Counted.model_validate(body).read_chat())}


def anthropic_error(error: HttpError) -> Json:
    message = error.message
    if too_long := error.too_long:  # agents compact their history when they read these words
        message = f"prompt is too long: {too_long.tokens} tokens > {too_long.context} maximum"
    return {
        "type": "error",
        "error": {"type": _ERROR_KINDS.get(error.status, "invalid_request_error"), "message": message},
    }


class Messages(Api):
    def __init__(self, body: Json, model: str, jobs: Jobs) -> None:
        given = Body.model_validate(body)
        form = given.output_config.format or given.output_format
        schema = form and Format(form.schema_ or {"type": "object"}, strict=True)
        self.query = given.query(given.read_chat(), max_tokens=given.max_tokens, format=schema)
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}

    def whole(self, replies: Sequence[Reply], usage: Usage) -> Json:
        (reply,) = replies
        content = [_block(block, block.text) for block in reply.blocks]
        return self._head | {"content": content, **_ending(reply), "usage": _usage(usage)}

    def first_events(self, usage: Usage) -> Iterator[str]:
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(usage)}
        yield _event("message_start", message=message)

    def events(self, update: Update) -> Iterator[str]:
        for block, what, text in update.changes:
            if what == "opened":
                yield _event("content_block_start", index=block.index, content_block=_block(block, ""))
            elif what == "grew":
                kind, key = _DELTAS[block.kind]
                yield _event("content_block_delta", index=block.index, delta={"type": kind, key: text})
            else:
                if block.kind == "reasoning":
                    signature = {"type": "signature_delta", "signature": block.id}
                    yield _event("content_block_delta", index=block.index, delta=signature)
                yield _event("content_block_stop", index=block.index)

    def last_events(self, replies: Sequence[Reply], usage: Usage) -> Iterator[str]:
        yield _event("message_delta", delta=_ending(replies[0]), usage=_usage(usage))
        yield _event("message_stop")

    def keep_alive(self) -> Iterator[str]:
        yield _event("ping")

    def failure_events(self, error: HttpError) -> Iterator[str]:
        yield event(anthropic_error(error), is_named=True)


def _system(given: Any) -> list[Turn]:
    if isinstance(given, list):
        given = [part for part in parts_of(given, "system") if not str(part.get("text")).startswith(_BILLING)]
    return [{"role": "system", "content": text}] if (text := text_of(given, "system")) else []


def _turns(message: Json) -> Iterator[Turn]:
    role, content = message.get("role"), message.get("content")
    if isinstance(content, str):
        yield {"role": role, "content": content}
    elif role == "assistant":
        yield _assistant_turn(list(parts_of(content, "messages")))
    else:
        for are_results, group in groupby(
            parts_of(content, "messages"), lambda part: part.get("type") == "tool_result"
        ):
            parts = list(group)
            yield from (
                map(_result, parts) if are_results else [{"role": role, "content": content_of(parts, "messages")}]
            )


def _assistant_turn(parts: list[Json]) -> Turn:
    thoughts = [{"text": part.get("thinking")} for part in parts if part.get("type") == "thinking"]
    texts = [part for part in parts if part.get("type") not in ("thinking", "redacted_thinking", "tool_use")]
    calls = [
        {"id": part.get("id"), "function": {"name": part.get("name"), "arguments": part.get("input")}}
        for part in parts
        if part.get("type") == "tool_use"
    ]
    reasoning = text_of(thoughts, "messages") or None
    return {"role": "assistant", "content": text_of(texts, "messages"), REASONING: reasoning, "tool_calls": calls}


def _result(part: Json) -> Turn:
    content = content_of(part.get("content"), "messages")
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    warning = [{"type": "text", "text": "Error: "}] if part.get("is_error") else []
    return {"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": warning + parts}


def _block(block: Block, text: str) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": Verbatim(text) if text else {}}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": block.id if text else ""}
    return {"type": "text", "text": text}


def _ending(reply: Reply) -> Json:
    reason = "stop_sequence" if reply.stop_string else _STOP_REASONS[reply.finish or "stop"]
    return {"stop_reason": reason, "stop_sequence": reply.stop_string}


def _usage(usage: Usage) -> Json:
    read = {"input_tokens": usage.prompt - usage.cached, "cache_read_input_tokens": usage.cached}
    return read | {"cache_creation_input_tokens": 0, "output_tokens": usage.generated}


def _event(kind: str, /, **members: Any) -> str:
    return event({"type": kind, **members}, is_named=True)
