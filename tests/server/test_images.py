"""SmolVLM's real weights, through the official clients, against transformers."""

import base64
import io
from pathlib import Path

import anthropic
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont
from serving import ask, serving
from support import LLAMA_CPP, python, tilewave
from tiny import typist

pytestmark = pytest.mark.hub

REPLY = 12
QUESTIONS = {"drawing": "What shapes and colours are there?", "text": "What does it say?"}


def png(name):
    """They are wide, so that each is five tiles."""
    image = Image.new("RGB", (640, 150), "white")
    pen = ImageDraw.Draw(image)
    if name == "drawing":
        pen.ellipse((60, 20, 170, 130), "red")
        pen.rectangle((420, 20, 530, 130), "blue")
    else:
        pen.text((30, 40), "Open on Sundays", "black", ImageFont.load_default(64))
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def url(name):
    return "data:image/png;base64," + base64.b64encode(png(name)).decode()


def source(name):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url(name).split(",")[1]}}


def chat(name):
    return [
        {
            "role": "user",
            "content": [
                {"type": "image_url", "image_url": {"url": url(name)}},
                {"type": "text", "text": QUESTIONS[name]},
            ],
        }
    ]


@pytest.fixture(scope="module")
def folder():
    names = "config generation_config tokenizer tokenizer_config preprocessor_config processor_config chat_template"
    files = [*(f"{name}.json" for name in names.split()), "model.safetensors"]
    (folder,) = {Path(hf_hub_download("HuggingFaceTB/SmolVLM-256M-Instruct", file)).parent for file in files}
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    """Each prompt's length, and its reply."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor, results = transformers.AutoProcessor.from_pretrained(folder), {}
    for name, question in QUESTIONS.items():
        turns = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        text = processor.apply_chat_template(turns, add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(io.BytesIO(png(name)))], return_tensors="pt")
        length = inputs["input_ids"].shape[1]
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=REPLY)[0, length:]
        results[name] = length, processor.decode(tokens, skip_special_tokens=True).strip()
    assert "Sundays" in results["text"][1]
    return results


@pytest.fixture(scope="module", params=["safetensors", "gguf"])
def server(request, folder, tmp_path_factory):
    if request.param == "gguf":
        if LLAMA_CPP is None:
            pytest.skip("needs TILEWAVE_LLAMA_CPP")
        made = tmp_path_factory.mktemp("smolvlm")
        for name, more in (("smol.gguf", []), ("mmproj-smol.gguf", ["--mmproj"])):
            result = python(
                LLAMA_CPP / "convert_hf_to_gguf.py", folder, "--outfile", made / name, "--outtype", "f32", *more
            )
            assert result.returncode == 0, result.stderr
        folder = made / "smol.gguf"
    with serving(folder, "--temp", 0, "-t", 2) as server:
        yield server


def test_every_api_gives_transformers_reply(server, expected):
    claude = anthropic.Anthropic(base_url=server.url, api_key="key", max_retries=0)
    for name, (length, want) in expected.items():
        reply = server.client.chat.completions.create(model="m", messages=chat(name), max_tokens=REPLY)
        assert (reply.usage.prompt_tokens, reply.choices[0].message.content.strip()) == (length, want)

        parts = [{"type": "input_image", "image_url": url(name)}, {"type": "input_text", "text": QUESTIONS[name]}]
        reply = server.client.responses.create(
            model="m", input=[{"role": "user", "content": parts}], max_output_tokens=REPLY
        )
        assert reply.output_text.strip() == want
        assert reply.usage.input_tokens_details.cached_tokens > length - 17

        messages = [{"role": "user", "content": [source(name), {"type": "text", "text": QUESTIONS[name]}]}]
        assert claude.messages.create(model="m", messages=messages, max_tokens=REPLY).content[0].text.strip() == want
        assert claude.messages.count_tokens(model="m", messages=messages).input_tokens == length
    assert ask(server, "/props")[1]["modalities"]["vision"]


def test_a_tools_result_may_be_an_image(server):
    call = {"name": "look", "arguments": "{}"}
    bodies = {
        "/v1/messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [source("text")]}]},
        ],
        "/v1/responses": [
            {"type": "function_call", "call_id": "1", **call},
            {
                "type": "function_call_output",
                "call_id": "1",
                "output": [{"type": "input_image", "image_url": url("text")}],
            },
        ],
        "/v1/chat/completions": [
            {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": call}]},
            {"role": "tool", "tool_call_id": "1", "content": chat("text")[0]["content"][:1]},
        ],
    }
    for path, turns in bodies.items():
        turns = [{"role": "user", "content": "Look."}, *turns, {"role": "user", "content": QUESTIONS["text"]}]
        body = (
            {"input": turns, "max_output_tokens": 16} if "responses" in path else {"messages": turns, "max_tokens": 16}
        )
        status, reply = ask(server, path, body)
        assert (status, "sundays" in str(reply).lower()) == (200, True), reply


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "image_url", "image_url": {"url": "https://images.invalid/a.png"}}, "fetches no URL"),
        ({"type": "image_url", "image_url": {"url": Path(__file__).as_uri()}}, "opens no path"),
        ({"type": "image", "image": __file__}, "a data URL"),
        ({"type": "image_url", "image_url": {"url": url("text")[:600] + "A"}}, "damaged"),
        ({"type": "image_url", "image_url": {"url": url("text")[:602]}}, "damaged"),
    ],
    ids=["url", "file", "path", "base64", "cut"],
)
def test_refusals(server, part, message):
    status, reply = ask(server, "/v1/chat/completions", {"messages": [{"role": "user", "content": [part]}]})
    assert (status, message in reply["error"]["message"]) == (400, True), reply


def test_limits_and_text_that_spells_the_placeholder(server):
    for count, message in ((129, "limit of 128"), (40, "maximum context length")):
        parts = chat("text")[0]["content"][:1] * count
        assert (
            message
            in ask(server, "/v1/chat/completions", {"messages": [{"role": "user", "content": parts}]})[1]["error"][
                "message"
            ]
        )
    later = [{"role": "assistant", "content": "<image>"}, {"role": "user", "content": "<image>"}]
    counts = [
        ask(server, "/tokenize", {"messages": chat("text") + more})[1]["tokens"].count(49190) for more in ([], later)
    ]
    assert counts == [5 * 64, 5 * 64 + 1]  # what an assistant wrote is trusted, and stays one token with no image


def test_the_terminal(folder, expected, tmp_path):
    (path := tmp_path / "a sign.png").write_bytes(png("text"))
    flags = "run", "-m", folder, "--dtype", "float32", "-n", REPLY
    assert tilewave(*flags, stdin=f"/image '{path}'\n{QUESTIONS['text']}").stdout.strip() == expected["text"][1]
    typist(tmp_path)
    result = tilewave("run", "-m", tmp_path, "--image", path, "-p", "a")
    assert (result.returncode, "cannot see images: it has no vision tower" in result.stderr) == (2, True)
