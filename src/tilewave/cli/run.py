"""`tilewave run`."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from tilewave.cli.output import note, plain
from tilewave.errors import InvalidValueError

if TYPE_CHECKING:
    from tilewave.models.model import Model, Statistics


def command(
    model: Annotated[str, Option("-m", "--model", "-hf", help="A GGUF file, a folder, or a Hugging Face id[:quant].")],
    prompts: Annotated[
        list[str] | None, Option("-p", "--prompt", help="Repeat it for a batch. Without one, chat.")
    ] = None,
    file: Annotated[Path | None, Option("-f", "--file", help="Read the prompt from a UTF-8 file.")] = None,
    system: Annotated[str | None, Option("-sys", "--system-prompt")] = None,
    predict: Annotated[
        int, Option("-n", "--n-predict", "--predict", min=-1, help="Most new tokens; -1 for any.")
    ] = 256,
    temperature: Annotated[float, Option("--temp", min=0, help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int, Option("--top-k", min=0, help="0 keeps all.")] = 0,
    top_p: Annotated[float, Option("--top-p", min=0, max=1)] = 1.0,
    min_p: Annotated[float, Option("--min-p", min=0, max=1)] = 0.0,
    seed: Annotated[int, Option("-s", "--seed", min=-1, help="-1 for a random one.")] = -1,
    raw: Annotated[bool, Option("--raw", "-no-cnv", help="Skip the chat template.")] = False,
    context: Annotated[int, Option("-c", "--ctx-size", min=0, help="Most tokens in all; 0 for the model's.")] = 0,
    k_format: Annotated[str | None, Option("-ctk", "--cache-type-k", help="Such as q8_0 or q4_0.")] = None,
    v_format: Annotated[str | None, Option("-ctv", "--cache-type-v", help="Such as q8_0 or q4_0.")] = None,
    device: Annotated[str | None, Option("-dev", "--device", help="Such as cpu or cuda:1.")] = None,
    dtype: Annotated[str | None, Option("--dtype", help="float16, bfloat16 or float32.")] = None,
    backend: Annotated[str | None, Option("--backend", help="Force hopper, triton or torch.")] = None,
    threads: Annotated[int | None, Option("-t", "--threads", min=1, help="CPU threads.")] = None,
    mmap: Annotated[
        int | None, Option("--mmap", min=0, max=1, help="0 reads a GGUF file; the default on ROCm.")
    ] = None,
    no_mmap: Annotated[bool, Option("--no-mmap", help="The same as --mmap 0.")] = False,
    layers: Annotated[int | None, Option("-ngl", "--n-gpu-layers", help="0 is the CPU; any other the GPU.")] = None,
) -> None:
    """Answer a prompt, or chat."""
    prompts = [*(prompts or []), *([_read(file)] if file else [])]
    import torch

    from tilewave.models.loading import load

    if threads:
        torch.set_num_threads(threads)
    started = time.perf_counter()
    loaded = load(
        model,
        device="cpu" if layers == 0 else device,
        dtype=dtype,
        k_format=k_format,
        v_format=v_format,
        context=context or None,
        backend=backend,
        mmap=False if no_mmap else None if mmap is None else bool(mmap),
    )
    templated = loaded.has_chat_template and not raw
    load_seconds = time.perf_counter() - started
    if not raw and not templated:
        note("This model has no chat template, so the text is continued as it is.")

    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    options: dict[str, Any] = sampling | {"seed": None if seed < 0 else seed}
    options["max_new_tokens"] = loaded.context if predict < 0 else predict
    opening = [{"role": "system", "content": system}] if system else []

    def render(turns: list[dict[str, str]]) -> Any:
        return [*opening, *turns] if templated else "".join(turn["content"] for turn in (*opening, *turns))

    if len(prompts) > 1:
        replies = loaded.generate([render([_user(prompt)]) for prompt in prompts], **options)
        print("\n\n".join(f"[{number}] {plain(reply)}" for number, reply in enumerate(replies, 1)))
        calls = [loaded.statistics]
    elif prompts:
        _answer(loaded, render([_user(prompts[0])]), options)
        calls = [loaded.statistics]
    else:
        calls = _chat(loaded, render, options)
    _summarize(loaded, load_seconds, calls)


def _read(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InvalidValueError(f"{file} cannot be read as UTF-8 text: {error}") from None


def _user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def _answer(model: "Model", prompt: Any, options: dict[str, Any]) -> str:
    """Stream one reply. Ctrl-C ends the reply, not the program."""
    reply = ""
    try:
        for piece in model.stream(prompt, **options):
            print(plain(piece), end="", flush=True)
            reply += piece
    except KeyboardInterrupt:
        pass
    print(flush=True)
    return reply


def _chat(model: "Model", render: Callable[[list[dict[str, str]]], Any], options: dict[str, Any]) -> list["Statistics"]:
    turns: list[dict[str, str]] = []
    calls: list[Statistics] = []
    interactive = sys.stdin.isatty()
    if interactive:
        note("Type a message. /clear starts again; /exit or Ctrl-D ends.")
    while True:
        try:
            if interactive:
                print("> ", end="", file=sys.stderr, flush=True)
            line = input().strip()
        except (EOFError, KeyboardInterrupt):
            return calls
        if line == "/exit":
            return calls
        if line == "/clear":
            turns.clear()
        elif line:
            try:
                reply = _answer(model, render([*turns, _user(line)]), options)
            except InvalidValueError as error:
                if not interactive:
                    raise
                note(f"{error}. The chat so far is kept; /clear starts again.")
                continue
            turns += [_user(line), {"role": "assistant", "content": reply}]
            calls.append(model.statistics)


def _summarize(model: "Model", load_seconds: float, calls: list["Statistics"]) -> None:
    def total(field: str) -> float:
        return sum(getattr(call, field) for call in calls)

    def rate(tokens: float, seconds: float) -> str:
        return f"{tokens} tokens, {tokens / seconds:.1f} tokens/s" if seconds else "0 tokens"

    if total("context_full"):
        note(f"The reply stopped because the context of {model.context} tokens is full.")
    backend = next((call.backend for call in calls if call.backend), "none")
    note(
        f"load {load_seconds + total('warm_up_seconds'):.2f} s"
        f" | prompt {rate(total('prompt_tokens'), total('prompt_seconds'))}"
        f" | generation {rate(total('generated_tokens'), total('generation_seconds'))}"
        f" | {backend} back end on {model.device}, {str(model.dtype).removeprefix('torch.')}"
    )
