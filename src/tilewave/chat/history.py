"""Ways to rewrite a history that a template would refuse, or would lose a part of.

Each changes a message by what lies beside it, and never moves one. So a chat that grows keeps its earlier tokens, and
the prefix cache finds them.
"""

from collections.abc import Callable, Sequence
from hashlib import blake2b
from itertools import takewhile
from typing import Any

from tilewave.chat.families.family import Family
from tilewave.chat.families.json_calls import dumps
from tilewave.chat.messages import REASONING, Turn

Rewrite = Callable[[list[Turn]], list[Turn]]

_SYSTEM_ROLES = ("system", "developer")


def developer_as_system(turns: list[Turn]) -> list[Turn]:
    return [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in turns]


def one_system_message(turns: list[Turn]) -> list[Turn]:
    """Those at the start are joined. A later one stays in its place, as a user's text."""
    leading = list(takewhile(lambda turn: turn["role"] in _SYSTEM_ROLES, turns))
    later = [turn | {"role": "user"} if turn["role"] in _SYSTEM_ROLES else turn for turn in turns[len(leading) :]]
    return [_joined(leading), *later] if leading else later


def system_as_user(turns: list[Turn]) -> list[Turn]:
    first, *later = one_system_message(turns)
    if first["role"] not in _SYSTEM_ROLES:
        return [first, *later]
    if later and later[0]["role"] == "user":
        return [_joined([first | {"role": "user"}, later[0]]), *later[1:]]
    return [first | {"role": "user"}, *later]


def user_first(turns: list[Turn]) -> list[Turn]:
    count = len(list(takewhile(lambda turn: turn["role"] in _SYSTEM_ROLES, turns)))
    if count < len(turns) and turns[count]["role"] == "user":
        return turns
    return [*turns[:count], {"role": "user", "content": ""}, *turns[count:]]


def alternating(turns: list[Turn]) -> list[Turn]:
    """Neighbours of one role are joined, unless calls would get lost in that. Then an empty turn parts them."""
    result: list[Turn] = []
    for turn in turns:
        if not result or turn["role"] != result[-1]["role"] or turn["role"] not in ("user", "assistant"):
            result.append(turn)
        elif "tool_calls" in turn or "tool_calls" in result[-1]:
            result += [{"role": "user", "content": ""}, turn]
        else:
            result[-1] = _joined([result[-1], turn])
    return result


def reply_between_result_and_user(text: str, turns: list[Turn]) -> list[Turn]:
    result: list[Turn] = []
    for turn in turns:
        if result and result[-1]["role"] == "tool" and turn["role"] == "user":
            result.append({"role": "assistant", "content": text})
        result.append(turn)
    return result


def with_named_results(turns: list[Turn]) -> list[Turn]:
    """Every call gets an id, and every result that id and the tool's name."""
    result, unanswered = [], dict[str, str]()
    for number, turn in enumerate(turns):
        if "tool_calls" in turn:
            calls = [{"id": f"c{number:04}n{index:03}"} | call for index, call in enumerate(turn["tool_calls"])]
            turn, unanswered = turn | {"tool_calls": calls}, {call["id"]: call["function"]["name"] for call in calls}
        elif turn["role"] == "tool" and unanswered:
            given = str(turn.get("tool_call_id"))
            identity = given if given in unanswered else next(iter(unanswered))
            turn = {"name": unanswered.pop(identity)} | turn | {"tool_call_id": identity}
        result.append(turn)
    return result


def stray_results_as_text(turns: list[Turn]) -> list[Turn]:
    result: list[Turn] = []
    for turn in turns:
        is_stray = turn["role"] == "tool" and not (
            result and ("tool_calls" in result[-1] or result[-1]["role"] == "tool")
        )
        result.append(_result_as_text(turn) if is_stray else turn)
    return result


def short_ids(turns: list[Turn]) -> list[Turn]:
    """Mistral's templates take nine letters and digits."""

    def short(holder: dict[str, Any], key: str) -> dict[str, Any]:
        identity = str(holder.get(key, ""))
        fits = key not in holder or (len(identity) == 9 and identity.isascii() and identity.isalnum())
        return holder if fits else holder | {key: blake2b(identity.encode(errors="replace")).hexdigest()[:9]}

    return [short(turn, "tool_call_id") for turn in _each_call(turns, lambda call: short(call, "id"))]


def arguments_as_json(turns: list[Turn]) -> list[Turn]:
    def written(call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": call["function"] | {"arguments": dumps(call["function"]["arguments"])}}

    return _each_call(turns, written)


def one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Each is followed by its result."""
    result: list[Turn] = []
    index = 0
    while index < len(turns):
        turn, calls = turns[index], turns[index].get("tool_calls", ())
        index += 1
        if len(calls) < 2:
            result.append(turn)
            continue
        answers = list(takewhile(lambda later: later["role"] == "tool", turns[index:]))
        index += len(answers)
        for number, call in enumerate(calls):
            result.append((turn if number == 0 else {"role": "assistant", "content": ""}) | {"tool_calls": [call]})
            result += [answer for answer in answers if answer.get("tool_call_id") == call["id"]][:1]
            answers = [answer for answer in answers if answer is not result[-1]]
        result += answers
    return result


def text_before_calls(turns: list[Turn], *, only_past: bool = False) -> list[Turn]:
    """It gets a turn of its own. With `only_past`, that waits until the assistant has given its final answer."""
    answers = [index for index, turn in enumerate(turns) if turn["role"] == "assistant" and "tool_calls" not in turn]
    end = max(answers, default=0) if only_past else len(turns)
    result = []
    for index, turn in enumerate(turns):
        if "tool_calls" in turn and turn["content"] and index < end:
            result += [{"role": "assistant", "content": turn["content"]}, turn | {"content": ""}]
        elif "tool_calls" in turn and turn["content"] and turn.get(REASONING):  # gpt-oss has one place for both
            result.append(turn | {"content": "", REASONING: f"{turn[REASONING]}\n\n{turn['content']}"})
        else:
            result.append(turn)
    return result


def reasoning_as(name: str, turns: list[Turn]) -> list[Turn]:
    return [{name if key == REASONING else key: value for key, value in turn.items()} for turn in turns]


def reasoning_as_part(turns: list[Turn]) -> list[Turn]:
    def with_parts(turn: Turn) -> Turn:
        texts = [{"type": "text", "text": turn["content"]}] if turn["content"] else []
        return turn | {"content": [{"type": "thinking", "thinking": turn[REASONING]}, *texts]}

    return [with_parts(turn) if turn.get(REASONING) else turn for turn in turns]


def calls_as_text(family: Family, turns: list[Turn]) -> list[Turn]:
    result = []
    for turn in map(dict, turns):
        if calls := turn.pop("tool_calls", None):
            turn["content"] = f"{turn['content']}{family.write([call['function'] for call in calls])}"
        result.append(turn)
    return result


def results_as_text(turns: list[Turn]) -> list[Turn]:
    return [_result_as_text(turn) if turn["role"] == "tool" else turn for turn in turns]


def with_tools_described(family: Family, tools: Sequence[Any], turns: list[Turn]) -> list[Turn]:
    listed = "\n".join(dumps(tool.get("function", tool)) for tool in tools)
    example = family.write([{"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}])
    instructions = {"role": "system", "content": f"You can call these tools:\n{listed}\nTo call one, write {example}"}
    return (
        [_joined([turns[0], instructions]), *turns[1:]] if turns[0]["role"] in _SYSTEM_ROLES else [instructions, *turns]
    )


def _result_as_text(turn: Turn) -> Turn:
    return {"role": "user", "content": f"<tool_response>{turn['content']}</tool_response>"}


def _each_call(turns: list[Turn], change: Callable[[dict[str, Any]], dict[str, Any]]) -> list[Turn]:
    return [
        turn | {"tool_calls": list(map(change, turn["tool_calls"]))} if "tool_calls" in turn else turn for turn in turns
    ]


def _joined(turns: Sequence[Turn]) -> Turn:
    return turns[0] if len(turns) == 1 else turns[0] | {"content": "\n\n".join(str(turn["content"]) for turn in turns)}
