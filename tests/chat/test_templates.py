"""Random calls and histories through the chat templates of llama.cpp's tree."""

import json
import random
import re
from itertools import pairwise

import pytest
from chats import NAMED, TEMPLATES, needs_templates, parsed, template

from tilewave.chat.messages import history_of
from tilewave.chat.parser import Expected
from tilewave.chat.reply import Tool
from tilewave.errors import InvalidValueError

pytestmark = needs_templates

FAMILIES = {
    "Qwen-Qwen2.5-7B-Instruct": "Qwen",
    "Qwen-Qwen3-0.6B": "Qwen",
    "Qwen3.5-4B": "Qwen35",
    "Qwen3-Coder": "Qwen35",
    "openai-gpt-oss-120b": "GptOss",
    "google-gemma-4-31B-it": "Gemma4",
    "GLM-4.6": "Glm",
    "GLM-4.7-Flash": "Glm",
    "meta-llama-Llama-3.1-8B-Instruct": "Llama3",
    "meta-llama-Llama-3.2-3B-Instruct": "Llama3",
    "mistralai-Mistral-Nemo-Instruct-2407": "Mistral",
    "Mistral-Small-3.2-24B-Instruct-2506": "Mistral",
    "mistralai-Ministral-3-14B-Reasoning-2512": "Mistral",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "DeepSeekR1",
    "deepseek-ai-DeepSeek-V3.1": "DeepSeek",
    "deepseek-ai-DeepSeek-V3.2": "DeepSeekDsml",
    "ibm-granite-granite-3.3-2B-Instruct": "Granite",
    "ibm-granite-granite-4.0": "Qwen",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "Qwen35",
    "NVIDIA-Nemotron-Nano-v2": "Nemotron",
    "StepFun3.5-Flash": "Qwen35",
    "MiniMax-M2": "MiniMax",
    "muse-glimmer": "Muse",
    "LFM2-8B-A1B": "Lfm2",
    "LFM2.5-Instruct": "Lfm2",
}
WORDS = [*"{}[]\\\"',:<>\n\t é😀", "007", "null", "true", "1e5", "a b", "```", "<b>", "\r\n", "\\n", '{"a": 1}']
WORDS += [f"{tag} x" for tag in ("</parameter>", "</function>", "</tool_call>", "</arg_value>", "</think>")]
KEYS = ["path", "file-path", "-i", "größe", "a.b", "name", "arguments", "x_1"]
HEADER = r"(?s)\A.{0,99}?(?:<\|end_header_id\|>|<\|end_of_role\|>|assistant\n|<\|start\|>assistant|model\n)"
END = r"<\|(call|eot|eot_id|im_end|end_of_text|tool_response|observation)\|?>|</s>|<.end.of.sentence.>"
END += r"|(?<=call>)\[e~\[|<SPECIAL_12>"


def text(source):
    return "".join(source.choices(WORDS, k=source.randrange(12)))


def value(source, depth=0):
    """A value, and a schema for it."""
    kind = source.choice(["string"] * 3 + ["integer", "number", "boolean"] + ["array", "object"] * (depth < 2))
    if kind == "array":
        return [value(source, depth + 1)[0] for _ in range(source.randrange(3))], {"type": kind}
    if kind == "object":
        return {key: value(source, depth + 1)[0] for key in source.sample(KEYS, source.randrange(3))}, {"type": kind}
    scalars = {"string": text(source), "integer": source.randrange(-(10**22), 10**22), "boolean": source.random() < 0.5}
    return scalars.get(kind, source.uniform(-1, 1) * 10 ** source.randrange(-9, 9)), {"type": kind}


def described(tool):
    return {"type": "function", "function": {"name": tool.name, "description": "A", "parameters": tool.parameters}}


@pytest.mark.parametrize("name", FAMILIES)
def test_random_arguments_come_back_exactly(name):
    source, real = random.Random(name), template(name)
    assert real.family is NAMED[FAMILIES[name]]
    for _ in range(150):
        drawn = {key: value(source) for key in source.sample(KEYS, source.randrange(5))}
        arguments, definitions = ({key: pair[side] for key, pair in drawn.items()} for side in (0, 1))
        properties = {key: source.choice([definitions[key], {"$ref": f"#/$defs/{key}"}]) for key in drawn}
        tool = Tool("get-it", "", {"type": "object", "properties": properties, "$defs": definitions})
        call = {"id": "abcdefghi", "function": {"name": tool.name, "arguments": arguments}}
        chat = [{"role": "user", "content": "Question"}, {"role": "assistant", "tool_calls": [call]}]
        whole = real.render_adapted(history_of(chat).turns, [described(tool)], {"add_generation_prompt": False})
        reply = re.split(END, re.sub(HEADER, "", whole.rpartition("Question")[2]))[0]
        cuts = [0, *sorted(source.sample(range(len(reply)), source.randrange(len(reply) // 2))), len(reply)]
        expected = Expected(real.family, {tool.name: tool}, streams_calls=source.random() < 0.5)
        calls = parsed(expected, [reply[start:end] for start, end in pairwise(cuts)])[2]
        assert json.dumps(calls, sort_keys=True) == json.dumps([(tool.name, arguments)], sort_keys=True), reply


TOOL = described(Tool("look", "", {"type": "object", "properties": {"at": {"type": "string", "description": "A"}}}))


def history(source):
    """Every text in it is a word of the form W1W. Reasoning is not among those, since templates drop it on purpose."""
    numbers, messages = iter(range(1000)), []

    def word():
        return f"W{next(numbers)}W"

    for kind in source.choices(
        ["system", "developer", "user", "user", "assistant", "calls", "calls"], k=source.randrange(1, 9)
    ):
        if kind != "calls":
            messages.append({"role": kind, "content": word()})
            continue
        written = [source.choice(['{"at": "%s"}', '{"at": "%s']) % word() for _ in range(source.randrange(1, 3))]
        identities = [f"toolu_{source.getrandbits(64):x}" for _ in written]
        calls = [
            {"id": identity, "type": "function", "function": {"name": "look", "arguments": arguments}}
            for identity, arguments in zip(identities, written, strict=True)
        ]
        thinking = {"reasoning_content": "Hm."} if source.random() < 0.5 else {}
        messages.append(
            {"role": "assistant", "content": word() if source.random() < 0.5 else None, "tool_calls": calls, **thinking}
        )
        messages += [{"role": "tool", "tool_call_id": identity, "content": word()} for identity in identities]
    return messages


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_keeps_every_message_or_refuses(name):
    source = random.Random(name)
    for _ in range(25):
        messages = history(source)
        try:
            prompt = template(name).render_adapted(history_of(messages).turns, source.choice([[TOOL], None]), None)
        except InvalidValueError as error:
            cause = str(error)
        else:
            assert set(re.findall(r"W\d+W", json.dumps(messages))) <= set(re.findall(r"W\d+W", prompt)), messages
            continue
        assert name not in FAMILIES, (cause, messages)
        assert re.search(r"would lose message \d|refused the prompt: \S", cause)


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"mistralai-Mistral-Nemo-Instruct-2407"}))
def test_a_late_system_message_leaves_the_prefix_alone(name):
    """Nemo's template moves the system prompt to the last question."""
    roles = ("system", "user", "assistant", "user", "assistant", "developer", "user")
    turns = [{"role": role, "content": f"W{number}W"} for number, role in enumerate(roles)]
    before, after = (template(name).render_adapted(turns[:count], None, None) for count in (4, 7))
    assert before.partition("W3W")[0] == after.partition("W3W")[0]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_last_message_of_the_assistant_is_left_open(name):
    turns = [{"role": "user", "content": "Tell."}, {"role": "assistant", "content": "Dawn came "}]
    assert template(name).render_adapted(turns, None, None, continues=True).endswith("Dawn came ")
