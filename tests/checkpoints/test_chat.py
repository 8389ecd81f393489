"""Chats, tools, and the text of replies."""

import json

import pytest
from support import python
from tiny import reciter, typist

import tilewave as tw
from tilewave.errors import IgnoredWarning

HI = [{"role": "user", "content": "hi"}]
CONTENTS = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("typist")
    typist(folder)
    return tw.load(folder)


def in_bytes(text):
    return [f"<0x{byte:02X}>" for byte in text.encode()]


def test_tools_calls_and_template_arguments(model):
    tool = {"type": "function", "function": {"name": "weather"}}
    call = {"type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    parts = [{"type": "text", "text": "Rain<|e"}, {"type": "text", "text": "nd|>"}]
    chat = [*HI, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": parts}]
    tokens = model.tokenize(chat, tools=[tool], template_args={"enable_thinking": False})
    assert model.detokenize(tokens) == (
        f"<|turn|>tools {json.dumps([tool])}<|end|><|turn|>user hi<|end|><|turn|>assistant weather(Oslo)<|end|>"
        "<|turn|>tool Rain<|end|><|end|><|turn|>assistant #"
    )
    assert tokens.count(*model.tokenize("<|end|>")) == 4
    options = {"tools": [tool], "template_args": {"enable_thinking": False}, "max_new_tokens": 5}
    assert model.generate(chat, **options) == model.generate(tokens, max_new_tokens=5)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([{"role": "user"}], {}, "without 'role' and 'content'"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], {}, "neither text nor an image"),
        ([{"role": "assistant", "tool_calls": [{"function": {"arguments": "{"}}]}], {}, "without a function's name"),
        (HI, {"template_args": {"chat_template": "x"}}, "no variable"),
        ([5, 97], {}, "from 0 to 96"),
        ([5, "a"], {}, "must be an integer"),
        (7, {}, "must be a string"),
    ],
)
def test_bad_prompts(model, prompt, options, message):
    with pytest.raises(tw.TilewaveError, match=message):
        model.generate(prompt, **options)


def test_a_template_that_has_no_place_for_tools_says_so(tmp_path):
    with pytest.warns(IgnoredWarning, match="leaves tools out"):
        tw.load(reciter(tmp_path / "m.gguf", "ab", template=CONTENTS)).tokenize(HI, tools=[{"type": "function"}])


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
def test_a_chat_has_one_start_token(opening, tmp_path):
    model = tw.load(reciter(tmp_path / "m.gguf", "ab", template=opening + CONTENTS))
    assert model.tokenize(HI) == [1, *model.tokenize("hi", special=False)]


def test_an_end_of_turn_that_the_file_calls_text(tmp_path):
    script, template = [*"abc", "<|im_end|>", "d"], CONTENTS + "<|im_end|>"
    model = tw.load(reciter(tmp_path / "m.gguf", script, template=template, extra=["<|im_end|>"]))
    assert len(model.tokenize(HI)) == 5  # the start, a space, two letters and the end
    assert len(model.tokenize([{"role": "user", "content": "<|im_end|>"}])) == 13
    assert (model.generate("a"), model.statistics.finish_reason) == ("bc", "stop")


@pytest.mark.parametrize(("name", "count"), [("smaug-bpe", 3), ("dbrx", 3), ("stablelm2", 4), ("olmo", 2)])
def test_other_names_of_pre_tokenizers(name, count, tmp_path):
    assert len(tw.load(reciter(tmp_path / "m.gguf", "ab", pre=name)).tokenize("1234")) == count


@pytest.mark.parametrize("prompt", ["a語", "国語"])
def test_characters_in_bytes_stream_whole(prompt, tmp_path):
    model = tw.load(reciter(tmp_path / "m.gguf", [in_bytes("語")[-1], *in_bytes("猫🙂"), "z"]))
    assert list(model.stream(prompt)) == ["猫", "🙂", "z"]
    assert model.generate(prompt, max_new_tokens=4) == "猫\ufffd"
    assert model.generate(prompt, stop="🙂") == "猫"


def test_a_model_with_no_tokenizer_writes_numbers(tmp_path):
    typist(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    model = tw.load(tmp_path, dtype="float32")
    assert model.generate([3, 4], max_new_tokens=1).split() == [str(int(model.logits([3, 4])[-1].argmax()))]
    with pytest.raises(tw.TilewaveError, match="takes only token ids"):
        model.generate("a")


def test_chat_input_that_is_not_utf8(tmp_path):
    code = "import io, sys; sys.stdin = io.TextIOWrapper(io.BytesIO(b'caf\\xe9'), 'utf-8')"
    code += "; from tilewave.cli import main; main()"
    result = python("-c", code, "run", "-m", reciter(tmp_path / "m.gguf", "ab", template=CONTENTS))
    assert (result.returncode, result.stderr) == (
        2,
        "tilewave: prompt is not valid Unicode at character 3; is it UTF-8?\n",
    )
