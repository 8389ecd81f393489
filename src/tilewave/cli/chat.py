"""The conversation of `tilewave run`: where its turns come from, and how its replies are shown."""

import re
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tilewave.chat.messages import REASONING, Turn
from tilewave.chat.parser import Expected, ReplyParser, start_after
from tilewave.chat.parts import Part, Reasoning, Text
from tilewave.cli.output import note, plain
from tilewave.errors import InvalidValueError, UnsupportedError
from tilewave.model import Model, Statistics, parts_of
from tilewave.vision.decoding import contents

COMMANDS = {
    "/help": "show this",
    "/image": "add the file that follows it to the next message",
    "/clear": "start again",
    "/exit": "end; so does Ctrl-D",
}
_KEYS = "Alt-Enter starts a new line, Up recalls a message, and Ctrl-C stops a reply or clears the line."
_FIELDS: dict[str, type[Reasoning | Text]] = {REASONING: Reasoning, "content": Text}
_IMAGE = re.compile(r"/image\b\s*(.*)")
_DIM, _NORMAL = "\x1b[2m", "\x1b[22m"


class Chat:
    def __init__(self, model: Model, system: str | None, templated: bool, options: dict[str, Any]) -> None:
        self.calls: list[Statistics] = []
        self._model = model
        self._system = [{"role": "system", "content": system}] if system else []
        self._templated = templated
        self._options = options
        self._turns: list[Turn] = []
        self._images: list[dict[str, Any]] = []  # for the next message

    def attach(self, path: Path) -> None:
        """It is read now, so the chat outlives the file."""
        if not self._templated:
            raise InvalidValueError("an image needs the chat template")
        part = {"type": "image", "image": contents(path.expanduser())}
        self._model.tokenize([{"role": "user", "content": [part]}])  # which checks it
        self._images.append(part)

    def answer_all(self, messages: list[str]) -> None:
        """As one batch, each in a conversation of its own."""
        replies = self._model.generate([self._prompt(message) for message in messages], **self._options)
        print("\n\n".join(f"[{number}] {plain(reply)}" for number, reply in enumerate(replies, 1)), flush=True)
        self._record()

    def answer(self, message: str) -> None:
        """Stream one reply. Ctrl-C ends the reply, not the program."""
        prompt = self._prompt(message)
        pieces, reply = _until_interrupted(self._model.stream(prompt, **self._options)), {"content": ""}
        try:
            for piece, parts in self._told_apart(prompt, pieces):
                print(_styled(parts, reply) if sys.stdout.isatty() else plain(piece), end="", flush=True)
                reply |= {name: reply.get(name, "") + text for name, text in parts.items()}
        except KeyboardInterrupt:  # while printing
            pieces.close()
        print(flush=True)
        self._turns += [self._asking(message), {"role": "assistant", **reply}]
        self._images = []
        self._record()

    def converse(self, entries: Iterable[str], single_turn: bool) -> None:
        for entry in map(str.strip, entries):
            if entry == "/exit":
                return
            if entry == "/clear":
                self._turns, self._images = [], []
            elif entry == "/help":
                for line in (*(f"{name:8}{meaning}" for name, meaning in COMMANDS.items()), _KEYS):
                    note(line)
            elif entry:
                try:
                    if named := _IMAGE.fullmatch(entry):
                        self.attach(Path(named[1].strip("'\"")))  # a terminal quotes a file that is dropped on it
                        continue
                    self.answer(entry)
                except (InvalidValueError, UnsupportedError) as error:
                    if not sys.stdin.isatty():
                        raise
                    note(f"{error}. The chat so far is kept; /clear starts again.")
                    continue
                except KeyboardInterrupt:  # before the reply began, or just after it
                    continue
                if single_turn:
                    return

    def _asking(self, message: str) -> Turn:
        return {
            "role": "user",
            "content": [*self._images, {"type": "text", "text": message}] if self._images else message,
        }

    def _prompt(self, message: str) -> list[int]:
        turns = [*self._system, *self._turns, self._asking(message)]
        return self._model.tokenize(turns if self._templated else "".join(turn["content"] for turn in turns))

    def _told_apart(self, prompt: list[int], pieces: Iterable[str]) -> Iterator[tuple[str, dict[str, str]]]:
        """Each piece, with what it adds to the thinking and to the answer."""
        if not self._templated:
            yield from ((piece, {"content": piece}) for piece in pieces)
            return
        tokenizer = parts_of(self._model)[1].tokenizer
        family = tokenizer.template.family
        parser = ReplyParser(Expected(family, start=start_after(family, tokenizer.decode(prompt[-8:]))))
        yield from ((piece, _by_field(parser.feed(piece))) for piece in pieces)
        yield "", _by_field(parser.end(is_cut=False))

    def _record(self) -> None:
        self.calls.append(call := self._model.statistics)
        if call.context_full:
            note(f"The reply stopped because the context of {self._model.context} tokens is full.")
        elif "length" in call.finish_reasons:
            note(f"The reply was cut short at {self._options['max_new_tokens']} tokens; -n -1 lets it finish.")


def _by_field(parts: list[Part]) -> dict[str, str]:
    texts = {name: [part.text for part in parts if isinstance(part, kind)] for name, kind in _FIELDS.items()}
    return {name: "".join(pieces) for name, pieces in texts.items() if pieces}


def _until_interrupted(pieces: Iterator[str]) -> Generator[str, None, None]:
    with suppress(KeyboardInterrupt):
        yield from pieces


def _styled(parts: dict[str, str], earlier: dict[str, str]) -> str:
    thinking, answer = parts.get("reasoning_content", ""), parts.get("content", "")
    begins_answer = answer and not earlier["content"] and (thinking or "reasoning_content" in earlier)
    return (f"{_DIM}{plain(thinking)}{_NORMAL}" if thinking else "") + "\n\n" * bool(begins_answer) + plain(answer)


def typed() -> Iterator[str]:
    """What is entered at a terminal. A pasted block is one entry."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    editor: PromptSession[str] = PromptSession("> ", key_bindings=keys, output=create_output(sys.stderr))
    note("Type a message, or /help.")
    with suppress(EOFError):
        while True:
            try:
                yield editor.prompt()
            except KeyboardInterrupt:
                if not editor.default_buffer.text:
                    note("Ctrl-D or /exit ends the chat.")


def piped(lines: Iterable[str]) -> Iterator[str]:
    """All the text is one entry, unless lines that are commands divide it."""
    block: list[str] = []
    for line in lines:
        if line.strip() in COMMANDS or _IMAGE.fullmatch(line.strip()):
            yield from ("".join(block), line)
            block.clear()
        else:
            block.append(line)
    yield "".join(block)
