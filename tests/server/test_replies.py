"""Each family's replies, cut at every position."""

import json

import pytest
from support import LLAMA_CPP

from tilewave.server.dialects import DIALECTS, GENERIC, dialect_of
from tilewave.server.replies import Expected, ReplyParser, merge

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "hours": {"type": "array"}}
TOOLS = [
    {"type": "function", "function": {"name": "get-sky", "description": "", "parameters": {"properties": PROPERTIES}}}
]
ARGUMENTS = {"city": "Köln <1>", "days": 2, "hours": [1, {"a": True}]}
JSON, HOURS, CALL = json.dumps(ARGUMENTS), json.dumps(ARGUMENTS["hours"]), ("get-sky", ARGUMENTS)
NAMED = {dialect.name: dialect for dialect in DIALECTS.values()}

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
ANALYSIS = "<|channel|>analysis<|message|>Hm, so.<|end|><|start|>assistant"
REPLIES = [  # the family, the prompt's end, the reply; its thinking, its answer and its calls
    ("Qwen", "", f"<think>\nHm, so.\n</think>\n\nA <b> c.\n{QWEN}\n{QWEN}", "Hm, so.", "A <b> c.", [CALL] * 2),
    ("Qwen", "", " Write <think> or\n\n<tool_call ", "", " Write <think> or\n\n<tool_call ", []),
    ("Qwen", "", "<tool_call>{oops}</tool_call>", "", "<tool_call>{oops}", []),
    ("Qwen3.5", "<think>", f"Hm, so.\n</think>\n\n{QWEN35}\n{QWEN35}", "Hm, so.", "", [CALL] * 2),
    ("GLM", "<think>", f"Hm, so.</think>Yes.{GLM}<tool_call>now</tool_call>", "Hm, so.", "Yes.", [CALL, ("now", {})]),
    ("GLM", "", "\n<think></think>\nYes.", "", "Yes.", []),
    ("Gemma 4", "", f"<|channel>thought\nHm, so.\n<channel|>{GEMMA}{GEMMA}", "Hm, so.", "", [CALL] * 2),
    ("gpt-oss", "", f"{ANALYSIS}<|channel|>final<|message|>Set to=1.", "Hm, so.", "Set to=1.", []),
    (
        "gpt-oss",
        "",
        f"{ANALYSIS} to=functions.get-sky<|channel|>commentary json<|message|>{JSON}",
        "Hm, so.",
        "",
        [CALL],
    ),
    (
        "gpt-oss",
        "",
        "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.get-sky "
        f"<|constrain|>json<|message|>{JSON}",
        *("", "Wait.", [CALL]),
    ),
    ("Llama 3", "", f'{{"name": "get-sky", "parameters": {JSON}}}', "", "", [CALL]),
    ("Llama 3", "", '{"name": "Ada"}', "", '{"name": "Ada"}', []),
    ("Llama 3", "", 'So {"name": "a", "parameters": {}}', "", 'So {"name": "a", "parameters": {}}', []),
    ("Mistral", "", f'[TOOL_CALLS][{{"name": "get-sky", "arguments": {JSON}, "id": "a"}}]', "", "", [CALL]),
    (
        "Mistral",
        "",
        f"[THINK]Hm, so.[/THINK]Yes.[TOOL_CALLS]get-sky[ARGS]{JSON}[TOOL_CALLS]get-sky[CALL_ID]a[ARGS]{JSON}",
        *("Hm, so.", "Yes.", [CALL] * 2),
    ),
]


def parsed(expected, pieces, is_cut=False):
    parser, whole = ReplyParser(expected), {}
    for piece in pieces:
        merge(whole, parser.feed(piece))
    merge(whole, parser.end(is_cut))
    calls = [(own["function"]["name"], json.loads(own["function"]["arguments"])) for own in whole.get("tool_calls", [])]
    return whole.get("reasoning_content", ""), whole.get("content", ""), calls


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
    assert parsed(Expected(qwen, []), [QWEN]) == ("", QWEN, [])
    assert parsed(Expected(qwen, TOOLS, one_call=True), [QWEN * 2]) == ("", "", [CALL])
    assert parsed(Expected(qwen, TOOLS, "<think>", TOOLS), f"Hm.</think>{JSON}") == ("Hm.", "", [CALL])
    assert parsed(Expected(NAMED["gpt-oss"], TOOLS, NAMED["gpt-oss"].answer_opening, TOOLS), JSON) == ("", "", [CALL])


TEMPLATES = {
    "Qwen-Qwen2.5-7B-Instruct": "Qwen",
    "Qwen-Qwen3-0.6B": "Qwen",
    "Qwen3.5-4B": "Qwen3.5",
    "Qwen3-Coder": "Qwen3.5",
    "openai-gpt-oss-120b": "gpt-oss",
    "google-gemma-4-31B-it": "Gemma 4",
    "GLM-4.6": "GLM",
    "GLM-4.7-Flash": "GLM",
    "meta-llama-Llama-3.1-8B-Instruct": "Llama 3",
    "meta-llama-Llama-3.2-3B-Instruct": "Llama 3",
    "mistralai-Mistral-Nemo-Instruct-2407": "Mistral",
    "Mistral-Small-3.2-24B-Instruct-2506": "Mistral",
    "mistralai-Ministral-3-14B-Reasoning-2512": "Mistral",
}


@pytest.mark.skipif(LLAMA_CPP is None, reason="needs TILEWAVE_LLAMA_CPP")
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_call_that_a_real_template_writes(name):
    from transformers.utils.chat_template_utils import render_jinja_template

    template = (LLAMA_CPP / f"models/templates/{name}.jinja").read_text()
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "get-sky", "arguments": ARGUMENTS}}
    chat = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    (text,), _ = render_jinja_template([chat], TOOLS, chat_template=template, bos_token="", eos_token="")
    reply = text.rpartition("Question")[2].removesuffix("<|call|>").removesuffix("<|eot_id|>")
    reply = reply.rpartition("<|end_header_id|>")[2]
    dialect = dialect_of(template)
    assert (dialect.name, parsed(Expected(dialect, TOOLS), reply)[2]) == (TEMPLATES[name], [CALL])


def test_a_template_without_tools():
    assert dialect_of("{{ messages }}") is GENERIC
