"""`tilewave run`."""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tilewave.cli import flags, interrupts
from tilewave.cli.output import note
from tilewave.errors import InvalidValueError
from tilewave.tools import files

if TYPE_CHECKING:
    from tilewave.model import Model, Statistics

MAX_PROMPT_BYTES = 2**26
_CONTINUED_TOKENS = 256  # since a text that is no chat may never end


def command(
    model: flags.ModelFlags,
    loading: flags.LoadFlags,
    sampling: flags.SamplingFlags,
    prompts: Annotated[
        list[str] | None, Option("-p", "--prompt", help="Repeat it for a batch. Without one, chat.")
    ] = None,
    file: Annotated[Path | None, Option("-f", "--file", help="Read the prompt from a file.")] = None,
    images: Annotated[
        list[Path] | None,
        Option("--image", exists=True, dir_okay=False, help="For the first message; repeat it for more."),
    ] = None,
    system: Annotated[str | None, Option("-sys", "--system-prompt")] = None,
    conversation: Annotated[
        bool, Option("-cnv", "--conversation", help="Chat after the prompt too; in a pipe, each line is a turn.")
    ] = False,
    single_turn: Annotated[bool, Option("-st", "--single-turn", help="End after one reply.")] = False,
    predict: Annotated[
        int | None,
        Option(
            "-n", "--n-predict", "--predict", min=-1, help="Most new tokens; -1 for any, which a chat has by default."
        ),
    ] = None,
    seed: Annotated[int, Option("-s", "--seed", min=-1, help="-1 for a random one.")] = -1,
    raw: Annotated[bool, Option("--raw", "-no-cnv", "--no-conversation", help="Skip the chat template.")] = False,
) -> None:
    """Answer a prompt, or chat."""
    prompts = [*(prompts or []), *([files.read_text(file, MAX_PROMPT_BYTES)] if file else [])]
    if conversation and len(prompts) > 1:
        raise InvalidValueError(f"-cnv goes on from one prompt, and there are {len(prompts)}")
    if not model.name:
        raise InvalidValueError(f"name a model, as in `tilewave run {flags.EXAMPLE}`; `tilewave models` lists yours")
    with interrupts.ending_at_once():
        load_options = loading.load_options()
        from tilewave.cli.chat import Chat, piped, typed

        started = time.perf_counter()
        loaded = model.load(load_options)
        templated = loaded.has_chat_template and not raw
    load_seconds = time.perf_counter() - started
    if not raw and not templated:
        note("This model has no chat template, so the text is continued as it is.")

    if predict is None:
        predict = -1 if templated else _CONTINUED_TOKENS
    most_tokens = loaded.context if predict < 0 else predict
    options = sampling.given() | {"max_new_tokens": most_tokens, "seed": None if seed < 0 else seed}
    chat = Chat(loaded, system, templated, options)
    for image in images or ():
        chat.attach(image)
    if len(prompts) > 1:
        chat.answer_all(prompts)
    elif prompts:
        chat.answer(prompts[0])
    if not prompts or (conversation and not single_turn):
        chat.converse(typed() if sys.stdin.isatty() else sys.stdin if conversation else piped(sys.stdin), single_turn)
    _summarize(loaded, load_seconds, chat.calls)


def _summarize(model: "Model", load_seconds: float, calls: list["Statistics"]) -> None:
    def total(field: str) -> float:
        return sum(getattr(call, field) for call in calls)

    def rate(tokens: float, seconds: float) -> str:
        return f"{tokens} tokens, {tokens / seconds:.1f} tokens/s" if seconds else "0 tokens"

    backend = next((call.backend for call in calls if call.backend), "none")
    accepted, drafted = total("accepted_tokens"), total("drafted_tokens")
    drafts = f", {accepted} of {drafted} drafted tokens accepted" if drafted else ""
    note(
        f"load {load_seconds + total('warm_up_seconds'):.2f} s"
        f" | prompt {rate(total('prompt_tokens'), total('prompt_seconds'))}"
        f" | generation {rate(total('generated_tokens'), total('generation_seconds'))}"
        f"{drafts}"
        f" | {backend} back end on {model.device}, {str(model.dtype).removeprefix('torch.')}"
    )
