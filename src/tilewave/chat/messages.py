"""Chat messages in OpenAI's form, checked and made into what templates expect."""

import base64
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilewave.errors import InvalidTypeError, InvalidValueError

Message = Mapping[str, Any]
Turn = dict[str, Any]

REASONING = "reasoning_content"
MAX_IMAGES = 128
_OTHER_NAMES_OF_REASONING = ("reasoning", "thinking")
_IMAGE = f"image{secrets.token_hex(12)}x"  # which no text can know
IMAGE_MARK = re.compile(rf"{_IMAGE}(\d{{1,3}})x")


class History(NamedTuple):
    turns: list[Turn]  # whose texts have a mark where each image was
    images: list[object]


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and all(isinstance(turn, Mapping) for turn in prompt)


def history_of(messages: Sequence[Message]) -> History:
    images: list[object] = []
    return History([_normalized(message, images) for message in messages], images)


def image_mark(number: int) -> str:
    return f"{_IMAGE}{number}x"


def split_at_images(text: str, count: int) -> tuple[list[str], list[int]]:
    """The texts around the marks, and the number of each mark's image. Each of the `count` must be there once."""
    pieces = IMAGE_MARK.split(text)
    if sorted(numbers := list(map(int, pieces[1::2]))) != list(range(count)):
        raise InvalidValueError("the chat template would lose or repeat an image")
    return pieces[::2], numbers


def _normalized(message: Message, images: list[object]) -> Turn:
    """Its content is one string, its reasoning has one name, and a call's arguments are an object."""
    turn = {key: value for key, value in message.items() if value is not None}
    content, calls = turn.get("content"), turn.pop("tool_calls", None)
    if isinstance(function := turn.pop("function_call", None), Mapping):  # as OpenAI's API had it before tools
        calls = [{"type": "function", "function": function}]
    if not isinstance(turn.get("role"), str) or (content is None and turn["role"] != "assistant"):
        raise InvalidValueError("prompt has a chat message without 'role' and 'content'")
    if turn["role"] == "function":
        turn["role"] = "tool"
    turn["content"] = turn.pop("refusal", "") if content is None else _joined(content, images)
    for name in _OTHER_NAMES_OF_REASONING:
        if isinstance(turn.get(name), str):
            turn.setdefault(REASONING, turn.pop(name))
    if calls:
        if not isinstance(calls, list | tuple) or not all(isinstance(call, Mapping) for call in calls):
            raise InvalidTypeError("prompt has a message whose tool_calls are no list of objects")
        turn["tool_calls"] = [_call(call) for call in calls]
    return turn


def _joined(content: Any, images: list[object]) -> Any:
    """Content of another shape is left for a template that knows it."""
    if not isinstance(content, list | tuple) or not all(
        isinstance(part, Mapping) and "type" in part for part in content
    ):
        return content
    return "".join(_text_of(part, images) for part in content)


def _text_of(part: Message, images: list[object]) -> str:
    kind, value = part["type"], part.get(str(part["type"]))
    if kind in ("text", "refusal") and isinstance(value, str):
        return value
    if kind not in ("image", "image_url"):
        raise InvalidValueError("prompt has a message with a part that is neither text nor an image")
    if len(images) == MAX_IMAGES:
        raise InvalidValueError(f"prompt has more images than the limit of {MAX_IMAGES}")
    images.append(value if kind == "image" else _of_data_url(value.get("url") if isinstance(value, Mapping) else value))
    return image_mark(len(images) - 1)


def _of_data_url(url: object) -> bytes:
    head, _, data = url.partition(",") if isinstance(url, str) else ("", "", "")
    if not head.lower().startswith("data:") or not head.lower().endswith(";base64"):
        raise InvalidValueError(
            "an image must be given as data:image/...;base64,...; tilewave fetches no URL and opens no path"
        )
    try:
        return base64.b64decode(data)
    except ValueError as error:
        raise InvalidValueError(f"an image's base64 is damaged: {error}") from None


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
