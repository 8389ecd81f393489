"""Tools in a prompt: the schema of a call that is forced, and words for a model whose template has none."""

import json
from typing import Any

from tilewave.checkpoints.chat import normalized
from tilewave.server.dialects import Tools

_INSTRUCTIONS = """You can call these tools:
{tools}
To call one, write <tool_call>{{"name": its name, "arguments": an object of its arguments}}</tool_call>"""


def forced_schema(tools: Tools) -> dict[str, Any]:
    """One tool's arguments, or an object with one tool's name as its only key."""
    functions = [tool["function"] for tool in tools]
    if len(functions) == 1:
        return {"type": "object", **functions[0]["parameters"]}
    choices = []
    for index, function in enumerate(functions):
        arguments = {"type": "object", "$id": f"urn:tool:{index}", **function["parameters"]}  # its $refs stay its own
        choices.append({"properties": {function["name"]: arguments}, "required": [function["name"]]})
    return {"anyOf": [{"type": "object", "additionalProperties": False, **choice} for choice in choices]}


def spelled_out(messages: list[dict[str, Any]], tools: Tools) -> list[dict[str, Any]]:
    """The same chat in plain turns, as the generic dialect reads them."""
    turns: list[dict[str, Any]] = []
    follows_result = False
    for turn in map(normalized, messages):
        for call in turn.pop("tool_calls", ()):
            turn["content"] = f"{turn['content']}<tool_call>{_json(call.get('function'))}</tool_call>"
        is_result = turn["role"] == "tool"
        if is_result:
            turn = {"role": "user", "content": f"<tool_response>{turn['content']}</tool_response>"}
        if follows_result and turn["role"] == "user":  # some templates demand that roles alternate
            turns[-1]["content"] += f"\n{turn['content']}"
        else:
            turns.append(turn)
        follows_result = is_result
    if tools:
        instructions = _INSTRUCTIONS.format(tools="\n".join(_json(tool["function"]) for tool in tools))
        earlier = f"{turns.pop(0)['content']}\n\n" if turns[0]["role"] == "system" else ""
        turns.insert(0, {"role": "system", "content": earlier + instructions})
    return turns


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
