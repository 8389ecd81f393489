"""Each family's replies, cut at every position."""

import json
import re

import pytest
from chats import NAMED, parsed

from tilewave.chat.families import GENERIC, family_of
from tilewave.chat.parser import Expected, ReplyParser
from tilewave.chat.parts import CallArguments, CallBegun, CallEnded
from tilewave.chat.reply import Tool

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "hours": {"type": "array"}}
TOOLS = {"get-sky": Tool("get-sky", "", {"properties": PROPERTIES})}
ARGUMENTS = {"city": "Köln <1>", "days": 2, "hours": [1, {"a": True}]}
JSON, HOURS, CALL = json.dumps(ARGUMENTS), json.dumps(ARGUMENTS["hours"]), ("get-sky", ARGUMENTS)

QWEN = f'<tool_call>\n{{"name": "get-sky", "arguments": {JSON}}}\n</tool_call>'
QWEN35 = (
    "<tool_call>\n<function=get-sky>\n<parameter=city>\nKöln <1>\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
    f"<parameter=hours>\n{HOURS}\n</parameter>\n</function>\n</tool_call>"
)
GLM = (
    "<tool_call>get-sky<arg_key>city</arg_key><arg_value>Köln <1></arg_value>\n<arg_key>days</arg_key>\n"
    f"<arg_value>2</arg_value><arg_key>hours</arg_key><arg_value>{HOURS}</arg_value></tool_call>"
)
GEMMA = '<|tool_call>call:get-sky{city:<|"|>Köln <1><|"|>,days:2,hours:[1,{a:true}]}<tool_call|>'
MINIMAX = (
    '<invoke name="get-sky">\n<parameter name="city">Köln <1></parameter>\n<parameter name="days">2</parameter>\n'
    f'<parameter name="hours">{HOURS}</parameter>\n</invoke>\n'
)
MUSE = "<atem:function_calls>\n" + re.sub("(?=invoke|parameter)", "atem:", MINIMAX) + "</atem:function_calls>"
NEXT = "<|eom|><|start|>assistant"
PYTHON = """get-sky(city='K\\u00f6ln <1>', days=2, hours=[1, {"a": True}])"""
ANALYSIS = "<|channel|>analysis<|message|>Hm, so.<|end|><|start|>assistant"
REPLIES = [  # the family, what the prompt has opened, the reply; its thinking, its answer and its calls
    ("Qwen", "turn", f"<think>\nHm, so.\n</think>\n\nA <b> c.\n{QWEN}\n{QWEN}", "Hm, so.", "A <b> c.", [CALL] * 2),
    ("Qwen", "turn", " Write <think> or\n\n<tool_call ", "", " Write <think> or\n\n<tool_call ", []),
    ("Qwen", "turn", "<tool_call>{oops}</tool_call>", "", "<tool_call>{oops}</tool_call>", []),
    ("Qwen35", "reasoning", f"Hm, so.\n</think>\n\n{QWEN35}\n{QWEN35}", "Hm, so.", "", [CALL] * 2),
    ("Glm", "reasoning", f"Hm, so.</think>Yes.{GLM}<tool_call>now</tool_call>", "Hm, so.", "Yes.", [CALL, ("now", {})]),
    ("Glm", "turn", "\n<think></think>\nYes.", "", "Yes.", []),
    ("Gemma4", "turn", f"<|channel>thought\nHm, so.\n<channel|>{GEMMA}{GEMMA}", "Hm, so.", "", [CALL] * 2),
    ("GptOss", "turn", f"{ANALYSIS}<|channel|>final<|message|>Set to=1.", "Hm, so.", "Set to=1.", []),
    (
        "GptOss",
        "turn",
        f"{ANALYSIS} to=functions.get-sky<|channel|>commentary json<|message|>{JSON}",
        "Hm, so.",
        "",
        [CALL],
    ),
    (
        "GptOss",
        "turn",
        "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.get-sky "
        f"<|constrain|>json<|message|>{JSON}",
        *("", "Wait.", [CALL]),
    ),
    ("Llama3", "turn", f'{{"name": "get-sky", "parameters": {JSON}}}', "", "", [CALL]),
    ("Qwen35", "reasoning", f"Hm, so.\n{QWEN35}", "Hm, so.", "", [CALL]),
    ("Qwen35", "reasoning", f"{QWEN35} No.</think>Yes.", f"{QWEN35} No.", "Yes.", []),
    ("Qwen35", "turn", "Yes.\n\n" + QWEN35.removeprefix("<tool_call>\n"), "", "Yes.", [CALL]),
    ("Gemma4", "turn", "Yes.<channel|>", "", "Yes.", []),
    ("Granite", "turn", f'<|tool_call|>[{{"name": "get-sky", "arguments": {JSON}}}]', "", "", [CALL]),
    (
        "MiniMax",
        "reasoning",
        f"Hm.</think>Yes.<minimax:tool_call>{MINIMAX * 2}</minimax:tool_call>",
        "Hm.",
        "Yes.",
        [CALL] * 2,
    ),
    ("Muse", "turn", f" to=self<|message|>Hm.{NEXT} to=user<|message|>Set to=1.", "Hm.", "Set to=1.", []),
    ("Muse", "turn", f" to=get-sky<|message|>{MUSE}{NEXT} to=get-sky<|message|>{MUSE}", "", "", [CALL] * 2),
    ("Nemotron", "turn", f'Yes.<TOOLCALL>[{{"name": "get-sky", "arguments": {JSON}}}]</TOOLCALL>', "", "Yes.", [CALL]),
    ("Lfm2", "turn", f"<|tool_call_start|>[{PYTHON}, now()]<|tool_call_end|>Yes.", "", "Yes.", [CALL, ("now", {})]),
    ("Lfm2", "turn", "<|tool_call_start|>[f(a='it\\'s\n\\d None)')]", "", "", [("f", {"a": "it's\n\\d None)"})]),
    ("Lfm2", "turn", "<|tool_call_start|>[f(a=g(1))]", "", "<|tool_call_start|>[f(a=g(1))]", []),
    ("Llama3", "turn", '{"name": "Ada"}', "", '{"name": "Ada"}', []),
    ("Llama3", "turn", 'So {"name": "a", "parameters": {}}', "", 'So {"name": "a", "parameters": {}}', []),
    ("Mistral", "turn", f'[TOOL_CALLS][{{"name": "get-sky", "arguments": {JSON}, "id": "a"}}]', "", "", [CALL]),
    (
        "Mistral",
        "turn",
        f"[THINK]Hm, so.[/THINK]Yes.[TOOL_CALLS]get-sky[ARGS]{JSON}[TOOL_CALLS]get-sky[CALL_ID]a[ARGS]{JSON}",
        *("Hm, so.", "Yes.", [CALL] * 2),
    ),
]


@pytest.mark.parametrize("row", REPLIES, ids=lambda row: row[0])
def test_any_cut_gives_the_same(row):
    family, opening, reply, *want = row
    for pieces in [reply, *((reply[:cut], reply[cut:]) for cut in range(len(reply)))]:
        assert list(parsed(Expected(NAMED[family], TOOLS, opening), pieces)) == want, pieces


@pytest.mark.parametrize("row", REPLIES, ids=lambda row: row[0])
def test_a_reply_that_is_cut_short_makes_no_part_of_a_call(row):
    family, opening, reply, _, _, every = row
    for cut in range(len(reply)):
        calls = parsed(Expected(NAMED[family], TOOLS, opening), [reply[:cut]], is_cut=True)[2]
        assert calls == every[: len(calls)]


def test_the_settings_of_a_request():
    qwen = NAMED["Qwen"]
    assert parsed(Expected(qwen), [QWEN]) == ("", QWEN, [])
    assert parsed(Expected(qwen, TOOLS, one_call=True), [QWEN * 2]) == ("", "", [CALL])
    assert parsed(Expected(qwen, TOOLS, "reasoning", is_forced=True), f"Hm.</think>{JSON}") == ("Hm.", "", [CALL])
    assert parsed(Expected(NAMED["GptOss"], TOOLS, "answer", is_forced=True), JSON) == ("", "", [CALL])
    assert family_of("{{ messages }}") is GENERIC


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"$ref": "#/$defs/Point"}, '{"x": 1}', {"x": 1}),
        ({"allOf": [{"$ref": "#/$defs/Point"}]}, '{"x": 1}', {"x": 1}),
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": "number"}, "1234567890123456789", 1234567890123456789),
        ({"type": "boolean"}, "True", True),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "\t a </arg_value> b </tool_call> c\n", "\t a </arg_value> b </tool_call> c\n"),
    ],
)
def test_an_argument_takes_its_schemas_type(schema, written, value):
    tool = Tool("f", "", {"properties": {"a": schema}, "$defs": {"Point": {"type": "object"}}})
    reply = f"<tool_call>f<arg_key>a</arg_key><arg_value>{written}</arg_value></tool_call>"
    assert parsed(Expected(NAMED["Glm"], {"f": tool}), reply)[2] == [("f", {"a": value})]


def test_long_arguments_stream_and_never_look_complete_too_soon():
    parser = ReplyParser(Expected(NAMED["Qwen35"], TOOLS, streams_calls=True))
    parts = parser.feed(f"<tool_call>\n<function=get-sky>\n<parameter=city>\n{'a' * 99}")
    assert parts == [CallBegun("get-sky"), CallArguments('{"city": "' + "a" * 99)]
    assert parser.feed("\n</parameter>\n<parameter=") == [CallArguments('"')]
    assert parser.end(is_cut=True)[0] == CallEnded(is_complete=False)
    assert (parser.calls, parser.has_abandoned_call) == (0, True)


def test_a_strict_call_that_decoding_has_not_held_is_no_call():
    expected = Expected(NAMED["Qwen"], {"get-sky": TOOLS["get-sky"]._replace(strict=True)})
    assert parsed(expected, QWEN, is_held=lambda name, place: False) == ("", QWEN, [])
