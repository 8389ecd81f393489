"""OpenAI's chat completions."""

import json
from collections.abc import Callable, Sequence
from typing import Any, Literal

from pydantic import Field

from tilewave.chat.reply import Tool
from tilewave.server.apis.api import Json
from tilewave.server.apis.choices import LEAST_LOGPROB, ChoicesApi, ChoicesBody
from tilewave.server.apis.fields import Function, Objects, Record, Templated, Tools, TopLogprobs, free_text_tool
from tilewave.server.errors import bad
from tilewave.server.jobs import Jobs
from tilewave.server.replies import Block, Reply, Scored, Update

_FIELDS = {"text": "content", "reasoning": "reasoning_content"}


class Listing(Record):
    """A tool, or a mention of one."""

    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: dict[str, Any] | None = None

    @property
    def tool(self) -> Tool:
        if self.type == "custom" and self.custom:
            return free_text_tool(self.custom)
        if self.function is None:
            raise bad("tools", f"a tool of the type {self.type} needs a member of that name")
        return self.function.tool


class Allowed(Record):
    mode: Literal["auto", "required"] = "auto"
    tools: Tools


class Body(ChoicesBody, Templated):
    messages: Objects = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Tools = []
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None


class ChatCompletions(ChoicesApi):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Json, model: str, jobs: Jobs) -> None:
        given = Body.model_validate(body)
        self._begin(given, model, jobs)
        listings = [Listing.model_validate(tool) for tool in given.tools]
        self._custom = {listing.tool.name for listing in listings if listing.type == "custom"}
        self._begun: set[int] = set()  # choices
        tools, forced = _chosen([listing.tool for listing in listings], given.tool_choice)
        chat = given.chat(
            given.messages,
            tools=tools,
            forced=forced,
            one_call=not given.parallel_tool_calls,
            streams_calls=not self._custom,
            effort=given.reasoning_effort,
        )
        self.query = given.query(
            chat,
            max_tokens=given.max_completion_tokens or given.max_tokens,
            copies=given.n,
            format=given.response_format.format,
            top_logprobs=given.top_logprobs if given.logprobs else None,
        )

    def _whole_choice(self, reply: Reply) -> Json:
        calls = [self._call(block, block.text) for block in reply.blocks if block.kind == "call"]
        message = {"role": "assistant", "content": reply.text_of("text") or (None if calls else "")}
        optional = {"reasoning_content": reply.text_of("reasoning"), "tool_calls": calls}
        return {
            "message": message | {key: value for key, value in optional.items() if value},
            "logprobs": self._logprobs(reply.scored),
        }

    def _piece(self, update: Update) -> Json | None:
        reply, delta, arguments = update.reply, dict[str, Any](), dict[Block, str]()
        for block, _, text in update.changes:
            if block.kind == "call":
                arguments[block] = arguments.get(block, "") + text
            elif text:
                delta[_FIELDS[block.kind]] = delta.get(_FIELDS[block.kind], "") + text
        opened = {change.block for change in update.changes if change.what == "opened"}
        for block, text in arguments.items():
            index = sum(earlier.kind == "call" for earlier in reply.blocks[: block.index])
            call = self._call(block, text) if block in opened else {"function": {"arguments": text}}
            delta.setdefault("tool_calls", []).append({"index": index, **call})
        if not (delta or update.scored or reply.finish):
            return None
        role = {} if reply.index in self._begun else {"role": "assistant"}
        self._begun.add(reply.index)
        return {"delta": role | delta, "logprobs": self._logprobs(update.scored)}

    def _call(self, block: Block, arguments: str) -> Json:
        if block.name in self._custom:
            return {
                "id": block.id,
                "type": "custom",
                "custom": {"name": block.name, "input": json.loads(arguments)["input"]},
            }
        return {"id": block.id, "type": "function", "function": {"name": block.name, "arguments": arguments}}

    def _logprobs(self, scored: Sequence[Scored]) -> Json | None:
        return {"content": logprob_entries(scored, self._token_bytes)} if scored else None


def logprob_entries(scored: Sequence[Scored], token_bytes: Callable[[int], bytes]) -> list[Json]:
    def entry(token: int, logprob: float) -> Json:
        spelled = token_bytes(token)
        return {
            "token": spelled.decode(errors="replace"),
            "logprob": max(logprob, LEAST_LOGPROB),
            "bytes": list(spelled),
        }

    return [
        entry(token, logprobs.chosen) | {"top_logprobs": [entry(*other) for other in logprobs.top]}
        for token, logprobs in scored
        if logprobs
    ]


def _chosen(tools: list[Tool], choice: str | Json) -> tuple[list[Tool], list[str]]:
    """The tools that the model is shown, and those of which it must call one."""
    if isinstance(choice, dict) and choice.get("type") != "allowed_tools":
        return tools, [Listing.model_validate(choice).tool.name]
    if isinstance(choice, dict):
        allowed = Allowed.model_validate(choice.get("allowed_tools"))
        names = {Listing.model_validate(tool).tool.name for tool in allowed.tools}
        tools, choice = [tool for tool in tools if tool.name in names], allowed.mode
    return tools_for(tools, choice)


def tools_for(tools: list[Tool], mode: str) -> tuple[list[Tool], list[str]]:
    if mode == "required" and not tools:
        raise bad("tool_choice", "it asks for a tool that is not among tools")
    return [] if mode == "none" else tools, [tool.name for tool in tools if mode == "required"]
