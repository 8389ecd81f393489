"""Reads a request to OpenAI's Responses API. The server stores nothing, so each brings its whole history."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from tilewave.chat.messages import REASONING, Turn
from tilewave.chat.reply import Tool
from tilewave.server.apis import fields
from tilewave.server.apis.api import Json
from tilewave.server.apis.chat import Allowed, tools_for
from tilewave.server.apis.fields import (
    Function,
    Listed,
    Objects,
    Record,
    ResponseFormat,
    Templated,
    TopLogprobs,
    content_of,
    text_of,
)
from tilewave.server.errors import bad
from tilewave.server.queries import MAX_MESSAGES, MAX_TOOLS, Chat

_NEEDS_STORAGE = ("previous_response_id", "conversation", "prompt", "background")
_CALLS, _RESULTS = ("function_call", "custom_tool_call"), ("function_call_output", "custom_tool_call_output")


class Reasoning(Record):
    effort: str | None = None


class Text(Record):
    format: ResponseFormat = ResponseFormat.model_validate({"type": "text"})


class Namespace(Record):
    name: fields.Name
    tools: fields.Tools = []


class Body(Templated):
    input: Annotated[
        Objects,
        Field(max_length=4 * MAX_MESSAGES),
        BeforeValidator(lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given),
    ]
    instructions: str = ""
    max_output_tokens: int | None = Field(None, ge=1)
    tools: fields.Tools = []
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    include: Listed[str] = []
    top_logprobs: TopLogprobs = 0


class Entry(NamedTuple):
    """A tool as the client knows it."""

    namespace: str | None
    name: str
    is_custom: bool = False


class Toolbox:
    """The model knows a tool by its bare name, unless two namespaces have that one.

    Tools that OpenAI would run itself, such as its web search, are left out.
    """

    def __init__(self, listed: list[Json]) -> None:
        found = list(_flattened(listed, None))
        if len(found) > MAX_TOOLS:
            raise bad("tools", f"there are {len(found)}, and the limit is {MAX_TOOLS}")
        self._uses = Counter(entry.name for entry, _ in found)
        self.tools = [tool._replace(name=self.name_of(entry.namespace, entry.name)) for entry, tool in found]
        self._entries = {f"{entry.namespace}.{entry.name}": entry for entry, _ in found}
        self._entries |= {tool.name: entry for tool, (entry, _) in zip(self.tools, found, strict=True)}

    def name_of(self, namespace: object, name: object) -> str:
        return f"{namespace}__{name}" if namespace and self._uses[str(name)] > 1 else str(name)

    def entry(self, name: str) -> Entry:
        return self._entries.get(name, Entry(None, name))


def _flattened(listed: list[Json], namespace: str | None) -> Iterator[tuple[Entry, Tool]]:
    for given in listed:
        if (kind := given.get("type")) == "namespace" and namespace is None:
            group = Namespace.model_validate(given)
            yield from _flattened(group.tools, group.name)
        elif kind in ("function", "custom"):
            tool = fields.free_text_tool(given) if kind == "custom" else Function.model_validate(given).tool
            yield Entry(namespace, tool.name, kind == "custom"), tool


def read(body: Json) -> tuple[Body, Toolbox, Chat]:
    for name in _NEEDS_STORAGE:
        if body.get(name):
            raise bad(name, "this server stores nothing; send the whole history as input")
    given = Body.model_validate(body)
    added = (item.get("tools") for item in given.input if item.get("type") == "additional_tools")
    toolbox = Toolbox(given.tools + [tool for tools in added for tool in fields.parts_of(tools, "input")])
    tools, forced = _chosen(toolbox, given.tool_choice)
    system = [{"role": "system", "content": given.instructions}] if given.instructions else []
    turns = system + _turns(given.input, toolbox)
    return (
        given,
        toolbox,
        given.chat(
            turns, tools=tools, forced=forced, one_call=not given.parallel_tool_calls, effort=given.reasoning.effort
        ),
    )


def _chosen(toolbox: Toolbox, choice: str | Json) -> tuple[list[Tool], list[str]]:
    if isinstance(choice, str):
        return tools_for(toolbox.tools, choice)
    if choice.get("type") != "allowed_tools":
        return toolbox.tools, [toolbox.name_of(choice.get("namespace"), choice.get("name", choice.get("type")))]
    allowed = Allowed.model_validate(choice)
    names = {toolbox.name_of(tool.get("namespace"), tool.get("name")) for tool in allowed.tools}
    return tools_for([tool for tool in toolbox.tools if tool.name in names], allowed.mode)


def _turns(items: list[Json], toolbox: Toolbox) -> list[Turn]:
    """The reasoning, text and calls that follow one another are one turn of the assistant's, as it wrote them."""
    turns: list[Turn] = []

    def reply(*later_parts: str) -> Turn:
        if not turns or turns[-1]["role"] != "assistant" or any(turns[-1].get(part) for part in later_parts):
            turns.append({"role": "assistant", "content": ""})
        return turns[-1]

    for item in items:
        kind = item.get("type") or "message"
        if kind == "message" and item.get("role") == "assistant":
            reply("content", "tool_calls")["content"] = text_of(item.get("content"), "input")
        elif kind == "message":
            turns.append({"role": item.get("role"), "content": content_of(item.get("content"), "input")})
        elif kind == "reasoning":
            if text := text_of(item.get("content") or item.get("summary"), "input"):
                reply(REASONING, "content", "tool_calls")[REASONING] = text
        elif kind in _CALLS:
            arguments = item.get("arguments") if kind == "function_call" else {"input": item.get("input")}
            function = {"name": toolbox.name_of(item.get("namespace"), item.get("name")), "arguments": arguments}
            reply().setdefault("tool_calls", []).append({"id": item.get("call_id"), "function": function})
        elif kind in _RESULTS:
            turns.append(
                {
                    "role": "tool",
                    "tool_call_id": item.get("call_id"),
                    "content": content_of(item.get("output"), "input"),
                }
            )
        elif kind != "additional_tools":
            raise bad("input", f"this server cannot read an item of the type {kind!r:.60}")
    return turns
