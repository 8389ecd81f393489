"""OpenAI's and Anthropic's own clients, against a server whose model recites."""

import json
import re
from contextlib import closing

import anthropic
import openai
import pytest
from scripted import reciter
from serving import ask, begin, serving
from support import VECTORS

TEXT = "A line with </tool_call> in it, and enough other words for it to be streamed."
ARGUMENTS = {"id": 12345678901234567890123, "text": TEXT}
WRITTEN = json.dumps(ARGUMENTS)
CALL = ['<tool_call>{"name": "save", "arguments": ', WRITTEN[:70], WRITTEN[70:90], WRITTEN[90:], "}</tool_call>"]
SCRIPTS = {
    "question": ["<think>", "I should save it.", "</think>", "One moment.", *CALL],
    "result": ["It is", " saved", " now."],
    "patch": ['<tool_call>{"name": "patch", "arguments": {"input": "a\\nb"}}</tool_call>'],
}
PROPERTIES = {"id": {"type": "integer"}, "text": {"type": "string"}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["id", "text"], "additionalProperties": False}
SAVE = {"name": "save", "description": "Saves a text."}
QUESTION = {"role": "user", "content": "Save a secret. " * 40}
CLIENTS = sorted(VECTORS.with_name("clients").glob("*.json"))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(reciter(tmp_path_factory.mktemp("reciter"), SCRIPTS), "--api-key", "key", "--temp", 0) as running:
        yield running
        assert not re.search("secret|Traceback", running.log)


@pytest.fixture(scope="module")
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="key", max_retries=0)


@pytest.mark.parametrize("strict", [False, True])
def test_chat_completions(server, strict):
    request = {
        "model": "m",
        "tools": [{"type": "function", "function": SAVE | {"parameters": SCHEMA, "strict": strict}}],
    }
    with server.client.chat.completions.stream(messages=[QUESTION], **request) as stream:
        (choice,) = stream.get_final_completion().choices
    message, (call,) = choice.message, choice.message.tool_calls
    assert (message.reasoning_content, message.content, choice.finish_reason) == (
        "I should save it.",
        "One moment.",
        "tool_calls",
    )
    assert (call.function.name, call.function.arguments) == ("save", WRITTEN)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Done."}
    after = server.client.chat.completions.create(messages=[QUESTION, message, result], **request)
    assert after.choices[0].message.content == "It is saved now."
    assert after.usage.prompt_tokens_details.cached_tokens > len(QUESTION["content"])


def test_responses(server):
    tools = [
        {
            "type": "namespace",
            "name": "files",
            "description": "",
            "tools": [{"type": "function", **SAVE, "parameters": SCHEMA}],
        }
    ]
    request = {"model": "m", "instructions": "Be brief.", "tools": [*tools, {"type": "web_search"}]}
    with server.client.responses.stream(input=[QUESTION], **request) as stream:
        events, response = list(stream), stream.get_final_response()
    reasoning, _, call = response.output
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type.endswith("arguments.delta")) == WRITTEN
    assert (reasoning.content[0].text, response.output_text) == ("I should save it.", "One moment.")
    assert (call.namespace, call.name, call.arguments) == ("files", "save", WRITTEN)
    history = [QUESTION, *response.output, {"type": "function_call_output", "call_id": call.call_id, "output": "Done."}]
    after = server.client.responses.create(input=history, **request)
    assert (after.output_text, after.status, after.usage.output_tokens) == ("It is saved now.", "completed", 4)
    assert after.usage.input_tokens == server.client.responses.input_tokens.count(input=history, **request).input_tokens
    assert after.usage.input_tokens_details.cached_tokens > len(QUESTION["content"])
    with pytest.raises(openai.BadRequestError, match="stores nothing"):
        server.client.responses.create(model="m", input="a", previous_response_id=after.id)


def test_a_custom_tool(server):
    cue = {"chat_template_kwargs": {"cue": "patch"}}
    with server.client.responses.stream(
        model="m", input="a", tools=[{"type": "custom", "name": "patch"}], extra_body=cue
    ) as stream:
        (call,) = stream.get_final_response().output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", "a\nb")


@pytest.mark.parametrize("is_eager", [False, True])
def test_messages(claude, is_eager):
    request = {
        "model": "m",
        "system": "Be brief.",
        "tools": [SAVE | {"input_schema": SCHEMA, "eager_input_streaming": is_eager}],
    }
    with claude.messages.stream(messages=[QUESTION], max_tokens=99, **request) as stream:
        message = stream.get_final_message()
    thinking, text, call = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == ("I should save it.", "One moment.", "tool_use")
    assert (call.name, call.input) == ("save", ARGUMENTS)
    assert claude.messages.create(messages=[QUESTION], max_tokens=99, **request).content[2].input == ARGUMENTS
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "Done."}]}
    history = [QUESTION, {"role": "assistant", "content": message.content}, result]
    after = claude.messages.create(messages=history, max_tokens=99, stop_sequences=[" now"], **request)
    assert (after.content[0].text, after.stop_reason, after.stop_sequence) == ("It is saved", "stop_sequence", " now")
    read, cached = after.usage.input_tokens, after.usage.cache_read_input_tokens
    assert read + cached == claude.messages.count_tokens(messages=history, **request).input_tokens
    assert cached > len(QUESTION["content"])


def test_anthropics_errors(server, claude):
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 65536 maximum"):
        claude.messages.create(model="m", max_tokens=1, messages=[{"role": "user", "content": "a" * 70000}])
    with pytest.raises(anthropic.AuthenticationError) as caught:
        claude.with_options(api_key="wrong").messages.create(model="m", max_tokens=1, messages=[QUESTION])
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "authentication_error")
    assert [model.id for model in claude.models.list()] == [model.id for model in server.client.models.list()]


def test_a_call_that_is_cut_short_is_never_complete(server, claude):
    tools = [{"type": "function", "function": SAVE}]
    for options in ({"max_tokens": 7}, {"stop": "enough"}):
        choice = server.client.chat.completions.create(model="m", messages=[QUESTION], tools=tools, **options).choices[
            0
        ]
        assert (choice.message.tool_calls, choice.finish_reason != "tool_calls") == (None, True)
    chunks = list(
        server.client.chat.completions.create(model="m", messages=[QUESTION], tools=tools, max_tokens=7, stream=True)
    )
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert ("".join(call.function.arguments for call in calls), chunks[-1].choices[0].finish_reason) == (
        WRITTEN[:90],
        "length",
    )
    *events, last = server.client.responses.create(
        model="m", input="a", tools=[{"type": "function", **SAVE}], max_output_tokens=7, stream=True
    )
    done = [event.item for event in events if event.type == "response.output_item.done"] + last.response.output
    assert (last.type, {item.type for item in done}) == ("response.incomplete", {"reasoning", "message"})
    with claude.messages.stream(
        model="m", messages=[QUESTION], tools=[SAVE | {"input_schema": SCHEMA}], max_tokens=7
    ) as stream:
        message = stream.get_final_message()
    assert (message.stop_reason, [block.type for block in message.content]) == ("max_tokens", ["thinking", "text"])


def test_a_thinking_budget_and_ignore_eos(server, claude):
    thinking = {"type": "enabled", "budget_tokens": 0}
    assert claude.messages.create(model="m", messages=[QUESTION], max_tokens=99, thinking=thinking).content == []
    endless = server.client.chat.completions.create(
        model="m", messages=[QUESTION], max_tokens=30, extra_body={"ignore_eos": True}
    )
    assert (endless.usage.completion_tokens, endless.choices[0].finish_reason) == (30, "length")


def test_drafts_under_a_strict_tool_and_a_budget(tmp_path):
    tools = [{"type": "function", "function": SAVE | {"parameters": SCHEMA, "strict": True}}]
    folder = reciter(tmp_path, SCRIPTS)
    with serving(folder, "-md", folder, "--spec-draft-n-max", 3, "--reasoning-budget", 99) as server:
        reply = server.client.chat.completions.create(model="m", messages=[QUESTION], tools=tools, max_tokens=99)
        assert reply.choices[0].message.tool_calls[0].function.arguments == WRITTEN
        server.wait_for_log(r"[1-9]\d* of \d+ drafted tokens accepted")


def test_the_log_has_a_line_for_each_request(server):
    ask(server, "/v1/completions", {"prompt": "a secret", "n": 0}, Authorization="Bearer key")
    server.client.completions.create(model="m", prompt="another secret", max_tokens=1)
    server.wait_for_log(
        r"POST /v1/completions 200 \| [\d.]+ s \| 14 prompt tokens \(0 cached\) at \d+/s \| 1 generated"
    )
    server.wait_for_log(r"POST /v1/completions 400 \| [\d.]+ s \| n: ")


TYPES = {
    "/v1/chat/completions": (openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk),
    "/v1/completions": (openai.types.Completion, None),
    "/v1/responses": (openai.types.responses.Response, openai.types.responses.ResponseStreamEvent),
    "/v1/messages": (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
    "/v1/messages/count_tokens": (anthropic.types.MessageTokensCount, None),
}


@pytest.mark.parametrize("path", CLIENTS, ids=lambda path: path.stem)
def test_what_real_clients_have_sent(server, path):
    """Each reply must pass the validation of the official client's types."""
    from pydantic import TypeAdapter

    for request in json.loads(path.read_text())["requests"]:
        route, body = request["route"], request["body"]
        if route not in TYPES:
            continue
        if isinstance(body.get("prompt"), list):
            body["prompt"] = [[5, 6]]  # in this model's vocabulary
        # Under a schema this model would never end a string.
        body.setdefault("max_output_tokens" if route == "/v1/responses" else "max_tokens", 60)
        with closing(begin(server, route, body, Authorization="Bearer key")) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        assert response.status == 200, text
        objects = re.findall(r"^data: (\{.*)", text, re.MULTILINE) if body.get("stream") else [text]
        assert objects
        for one in objects:
            # OpenAI's own type forgets that a prompt's first token has no probability.
            valid = one.replace("[null, ", "[", 2) if body.get("echo") else one
            TypeAdapter(TYPES[route][bool(body.get("stream"))]).validate_json(valid)
