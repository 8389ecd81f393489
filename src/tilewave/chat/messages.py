"""Chat messages in OpenAI's form, checked and made into what templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tilewave.errors import InvalidTypeError, InvalidValueError

Message = Mapping[str, Any]
Turn = dict[str, Any]

REASONING = "reasoning_content"
_OTHER_NAMES_OF_REASONING = ("reasoning", "thinking")


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and all(isinstance(turn, Mapping) for turn in prompt)


def normalized(message: Message) -> Turn:
    """Its content is one string, its reasoning has one name, and a call's arguments are an object."""
    turn = {key: value for key, value in message.items() if value is not None}
    content, calls = turn.get("content"), turn.pop("tool_calls", None)
    if isinstance(function := turn.pop("function_call", None), Mapping):  # as OpenAI's API had it before tools
        calls = [{"type": "function", "function": function}]
    if not isinstance(turn.get("role"), str) or (content is None and turn["role"] != "assistant"):
        raise InvalidValueError("prompt has a chat message without 'role' and 'content'")
    if turn["role"] == "function":
        turn["role"] = "tool"
    turn["content"] = turn.pop("refusal", "") if content is None else _joined(content)
    for name in _OTHER_NAMES_OF_REASONING:
        if isinstance(turn.get(name), str):
            turn.setdefault(REASONING, turn.pop(name))
    if calls:
        if not isinstance(calls, list | tuple) or not all(isinstance(call, Mapping) for call in calls):
            raise InvalidTypeError("prompt has a message whose tool_calls are no list of objects")
        turn["tool_calls"] = [_call(call) for call in calls]
    return turn


def _joined(content: Any) -> Any:
    """Content of another shape is left for a template that knows it."""
    if not isinstance(content, list | tuple) or not all(
        isinstance(part, Mapping) and "type" in part for part in content
    ):
        return content
    texts = [part.get(part["type"]) if part["type"] in ("text", "refusal") else None for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise InvalidValueError("prompt has a message with a part that is not text; tilewave reads only text")
    return "".join(map(str, texts))


def _call(call: Message) -> dict[str, Any]:
    """Arguments that are no JSON object, as after a model's mistake, are kept as they were written."""
    function = call.get("function", call)
    if isinstance(custom := call.get("custom"), Mapping):
        function = {"name": custom.get("name"), "arguments": {"input": custom.get("input")}}
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InvalidValueError("prompt has a tool call without a function's name")
    written = arguments = function.get("arguments") or {}
    if isinstance(written, str):
        try:
            arguments = json.loads(written)
        except (ValueError, RecursionError):
            arguments = None
    arguments = arguments if isinstance(arguments, Mapping) else {"malformed_arguments": written}
    identity = {"id": str(call["id"])} if call.get("id") is not None else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
