"""The flags and the chat of `tilewave run`."""

import os
import select
import subprocess
import sys
from unittest.mock import Mock

import pytest
from support import tilewave
from tiny import reciter, typist

import tilewave as tw
from tilewave.cli import driver, flags
from tilewave.cli.chat import Chat, piped

CONTENTS = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """After a question mark it thinks "hm" and says "ok"."""
    script = ["?", "<think>", "h", "m", "</think>", "o", "k"]
    path = tmp_path_factory.mktemp("run") / "m.gguf"
    return reciter(path, script, extra=["<think>", "</think>"], template=CONTENTS)


def test_a_command_line_of_llama_cli(thinker):
    habits = "-fa on -ngl all -dev none -lm none --jinja -cnv -st -b 8 -ub 2 --repeat-penalty 1.01 -n3"
    result = tilewave("run", "-hf", thinker, "-p", "-sm why?", *habits.split(), stdin="unread?")
    assert (result.returncode, result.stdout) == (0, "<think>hm\n"), result.stderr
    assert "cut short at 3 tokens" in result.stderr


@pytest.mark.parametrize(
    ("command", "words", "message"),
    [
        ("run", "-sm none", "tilewave has no -sm none"),
        ("bench", "-mg=0", "No such option: -mg"),
        ("serve", "-ts half", "-ts is 'half'"),
        ("serve", "--reasoning-format=none", "tilewave has no --reasoning-format none"),
        ("serve", "-ot exps=CPU", "No such option: -ot"),
        ("run", "why?", "a prompt goes after -p"),
        ("run", "-fa off", "'off' is not one of"),
        ("run", "-lm mlock", "'mlock' is not one of"),
        ("run", "-ngl most", "all, auto or a count"),
        ("run", "-dev CUDA0,CUDA1", "one device"),
    ],
)
def test_what_is_lacking_is_named(command, words, message):
    result = tilewave(command, "-m", "absent.gguf", *words.split())
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr


def test_llama_cpps_names_of_devices():
    given = [("ROCm0", "all"), ("CUDA1", "99"), ("cuda:1", "-1"), ("CUDA0", "0"), ("CPU", "auto"), (None, "all")]
    assert [flags.place(*pair) for pair in given] == ["cuda:0", "cuda:1", "cuda:1", "cpu", "cpu", None]


@pytest.mark.parametrize(("place", "indices"), [(None, [0]), ("cuda:3", [3]), ("cpu", [])])
def test_only_the_chosen_gpu_is_started_early(place, indices, monkeypatch):
    cuda = Mock(**{"cuInit.return_value": 0, "cuDeviceGet.return_value": 0})
    monkeypatch.setattr(driver.ctypes, "CDLL", lambda name: cuda)
    monkeypatch.setattr(driver.Thread, "start", driver.Thread.run)
    driver.begin_starting(place)
    assert [call.args[1] for call in cuda.cuDeviceGet.call_args_list] == indices
    assert cuda.cuDevicePrimaryCtxRetain.call_count == len(indices)


def test_step_tokens_bounds_a_pass(thinker, monkeypatch):
    model, sizes = tw.load(thinker, step_tokens=3), []
    run = model._runner.run
    monkeypatch.setattr(
        model._runner,
        "run",
        lambda chunks, *rest: (sizes.append(sum(c.end - c.start for c in chunks)), run(chunks, *rest))[1],
    )
    assert model.generate(["is it so?"] * 5) == ["<think>hm</think>ok"] * 5
    assert max(sizes) == 3


def test_a_piped_block_is_one_turn(thinker):
    assert list(piped(["a\n", "\n", "  b\n", "/clear\n", "c"])) == ["a\n\n  b\n", "/clear\n", "c"]
    for words, replies in (([], 1), (["-cnv"], 2)):
        assert tilewave("run", "-m", thinker, *words, stdin="a?\nb?\n").stdout.count("ok") == replies


def test_thinking_stays_out_of_the_content_of_later_turns(thinker, monkeypatch):
    model, prompts = tw.load(thinker), []
    stream = model.stream
    monkeypatch.setattr(model, "stream", lambda prompt, **options: (prompts.append(prompt), stream(prompt))[1])
    Chat(model, None, True, {}).converse(["a?", "b?", "/clear", "c?", "/exit", "d?"], single_turn=False)
    assert [model.detokenize(prompt) for prompt in prompts] == ["a?", "a?okb?", "c?"]


def test_at_a_terminal(thinker):
    keyboard, terminal = os.openpty()

    def enter(keys, until):
        os.write(keyboard, keys)
        shown = b""
        while not all(part in shown.partition(until[0])[2] for part in until[1:]):
            assert select.select([keyboard], [], [], 120)[0], shown
            shown += os.read(keyboard, 4096)
        return shown

    asks = b"\x1b[?2004h"  # the editor turns on bracketed paste
    command, environment = [sys.executable, "-m", "tilewave", "run", "-m", thinker], {"TERM": "xterm"}
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    with subprocess.Popen(command, env=os.environ | environment, **streams) as process:
        try:
            enter(b"", [b"/help", asks])
            pasted = enter(b"\x1b[200~a?\rb?\x1b[201~\r", [b"ok", asks])
            assert b"\x1b[2mh\x1b[22m\x1b[2mm\x1b[22m\r\n\r\nok" in pasted
            enter(b"/help\r", [b"start again", asks])
            enter(b"half a line\x03", [b"line", asks])
            enter(b"\x03", [b"Ctrl-D", asks])
            enter(b"?x\x7f\r", [b"ok", asks])
            enter(b"\x1b[A\r", [b"ok", asks])
            assert b"generation 18 tokens" in enter(b"\x04", [b"load", b"back end"])  # three replies, not four
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_only_a_text_that_is_no_chat_is_cut_short(tmp_path):
    typist(tmp_path, max_position_embeddings=400)
    chat, text = (tilewave("run", tmp_path, "-p", "a", *words) for words in ([], ["--raw"]))
    assert (len(chat.stdout) > 350, "context of 400 tokens is full" in chat.stderr) == (True, True), chat.stderr
    assert len(text.stdout) == 256 + 1
