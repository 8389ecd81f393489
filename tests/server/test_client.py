"""OpenAI's own client, against a real model."""

import json
from typing import Literal

import openai
import pydantic
import pytest
import torch
from serving import serving

import tilewave as tw

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    is_capital: bool


class Trip(pydantic.BaseModel):
    goal: Place


WEATHER, TRIP = openai.pydantic_function_tool(Place, name="weather"), openai.pydantic_function_tool(Trip, name="trip")


@pytest.fixture(scope="module")
def server(smollm):
    with serving(smollm, "-a", "smol") as running:
        yield running


@pytest.fixture(scope="module")
def model(smollm):
    return tw.load(smollm, dtype="float32")


def chat(server, messages=QUESTION, **options):
    return server.client.chat.completions.create(
        model="smol", messages=messages, **{"temperature": 0, "max_tokens": 40} | options
    )


def test_chat_whole_and_streamed(server, model):
    want, prompt = model.generate(QUESTION, max_new_tokens=40), len(model.tokenize(QUESTION))
    whole = chat(server)
    assert (whole.model, whole.choices[0].message.content, whole.choices[0].finish_reason) == ("smol", want, "stop")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (prompt, model.statistics.generated_tokens + 1)

    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    *chunks, last = chat(server, parts, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == want
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "stop")
    assert (last.choices, last.usage.prompt_tokens_details.cached_tokens) == ([], 32)
    assert [own.id for own in server.client.models.list()] == [server.client.models.retrieve("smol").id]
    assert "France" not in server.log


def test_a_reply_streams_before_it_ends(server):
    """It is a long one, since a GPU can finish a short one before the server has sent anything."""
    story = [{"role": "user", "content": "Tell me a long story."}]
    with chat(server, story, stream=True, max_tokens=400) as stream:
        assert [next(stream).choices[0].finish_reason for _ in range(3)] == [None] * 3


def test_stops_lengths_seeds_and_choices(server):
    assert chat(server, stop=" of").choices[0].message.content == "The capital"
    assert chat(server, max_completion_tokens=2).choices[0].finish_reason == "length"
    first, again = (chat(server, n=3, seed=5, temperature=1.5, max_tokens=6) for _ in range(2))
    texts = [choice.message.content for choice in first.choices]
    assert (texts, len(set(texts))) == ([choice.message.content for choice in again.choices], 3)
    assert first.usage.prompt_tokens == chat(server, max_tokens=1).usage.prompt_tokens


def test_log_probabilities(server, model):
    entries = chat(server, logprobs=True, top_logprobs=3, max_tokens=4, presence_penalty=1).choices[0].logprobs.content
    tokens = model.tokenize(QUESTION)
    for entry in entries:
        want = model.logits(tokens)[-1].log_softmax(0).cpu()
        tokens += model.tokenize(entry.token, special=False)
        torch.testing.assert_close(entry.logprob, want[tokens[-1]].item(), atol=1e-3, rtol=0)
        torch.testing.assert_close(
            [top.logprob for top in entry.top_logprobs], want.topk(3).values.tolist(), atol=1e-3, rtol=0
        )
        assert bytes(entry.bytes).decode() == entry.token
    assert len(entries) == 4


def test_completions(server, model):
    prompts = ["Once upon a", "1, 2, 3,"]
    whole = server.client.completions.create(model="smol", prompt=prompts, max_tokens=5, temperature=0, logprobs=1)
    assert [choice.text for choice in whole.choices] == model.generate(prompts, max_new_tokens=5)
    assert "".join(whole.choices[1].logprobs.tokens) == whole.choices[1].text
    options = {"prompt": model.tokenize(prompts[0]), "max_tokens": 5, "temperature": 0, "stream": True}
    assert (
        "".join(own.choices[0].text for own in server.client.completions.create(model="", **options))
        == whole.choices[0].text
    )


def test_a_json_schema(server, model):
    reply = server.client.chat.completions.parse(model="smol", messages=QUESTION, response_format=Trip, temperature=0)
    assert isinstance(reply.choices[0].message.parsed, Trip)
    for text in model.generate([QUESTION] * 3, json_schema=Place.model_json_schema(), temperature=3.0, seed=1):
        assert Place.model_validate_json(text).city in ("Paris", "Rome")
    for schema in ({"type": "nothing"}, {"$ref": "other.json"}, {"description": "x" * 2**16}):
        with pytest.raises(openai.BadRequestError, match="JSON schema cannot be used"):
            chat(server, response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": schema}})


def test_a_forced_call_and_the_turn_after(server):
    forced = {"tools": [WEATHER, TRIP], "tool_choice": {"type": "function", "function": {"name": "weather"}}}
    (choice,) = chat(server, **forced).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    Place.model_validate_json(call.function.arguments)
    with server.client.chat.completions.stream(model="smol", messages=QUESTION, temperature=0, **forced) as stream:
        assert (
            stream.get_final_completion().choices[0].message.tool_calls[0].function.arguments == call.function.arguments
        )

    def after(result):
        messages = [*QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
        return chat(server, messages, tools=[WEATHER], max_tokens=3, logprobs=True).choices[0].logprobs.content

    assert after("It is snowing.") != after("It is hot.")


def test_any_one_of_the_tools(server):
    choices = chat(
        server, tools=[WEATHER, TRIP], tool_choice="required", n=8, temperature=50, seed=1, max_tokens=99
    ).choices
    calls = [choice.message.tool_calls[0].function for choice in choices]
    assert {own.name for own in calls} == {"weather", "trip"}
    for own in calls:
        {"weather": Place, "trip": Trip}[own.name].model_validate(json.loads(own.arguments))
