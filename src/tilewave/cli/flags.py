"""The flags of the commands that load a model, in llama.cpp's spellings."""

import re
from enum import StrEnum
from typing import Annotated, Any

from typer import Option
from typer.core import TyperCommand

from tilewave.errors import InvalidValueError


class LoadMode(StrEnum):
    auto = "auto"
    none = "none"
    mmap = "mmap"


class FlashAttention(StrEnum):
    """Only `bench` can time attention that is not fused."""

    on = "on"
    auto = "auto"
    one = "1"


MODEL = ("-m", "--model", "-hf", "--hf-repo")

Source = Annotated[str, Option(*MODEL, help="A GGUF file, a folder, or a Hugging Face id[:quant].")]
Context = Annotated[int, Option("-c", "--ctx-size", min=0, help="Most tokens in a sequence; 0 for the model's.")]
KFormat = Annotated[str | None, Option("-ctk", "--cache-type-k", help="Such as q8_0 or q4_0.")]
VFormat = Annotated[str | None, Option("-ctv", "--cache-type-v", help="Such as q8_0 or q4_0.")]
Device = Annotated[str | None, Option("-dev", "--device", help="Such as cpu, cuda:1, CUDA0 or ROCm0.")]
Layers = Annotated[
    str, Option("-ngl", "--n-gpu-layers", "--gpu-layers", help="0 is the CPU; all, or any other count, the GPU.")
]
Dtype = Annotated[str | None, Option("--dtype", help="float16, bfloat16 or float32.")]
Backend = Annotated[str | None, Option("--backend", help="Force hopper, triton or torch.")]
Threads = Annotated[int | None, Option("-t", "--threads", min=1, help="CPU threads.")]
Batch = Annotated[int | None, Option("-b", "--batch-size", min=1, help="The smaller of -b and -ub is one pass.")]
Ubatch = Annotated[int | None, Option("-ub", "--ubatch-size", min=1)]
Loading = Annotated[LoadMode, Option("-lm", "--load-mode", help="none reads a GGUF file; the default on ROCm.")]
NoMmap = Annotated[bool, Option("--no-mmap", help="The same as -lm none.")]
Flash = Annotated[FlashAttention, Option("-fa", "--flash-attn", help="It is always on.")]
Jinja = Annotated[bool, Option("--jinja", help="The model's own template is always used.")]


class WholeFlags(TyperCommand):
    """Names a flag that the command lacks. The parser would take `-sm none` for `-s m`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        takes_value = {name: not getattr(param, "is_flag", False) for param in self.params for name in param.opts}
        words = iter(args)
        for word in words:
            name = word.partition("=")[0]
            if takes_value.get(word):
                next(words, None)
            elif name not in takes_value and re.fullmatch(r"-[A-Za-z][A-Za-z-]+", name):
                ctx.fail(f"No such option: {name}")
        return super().parse_args(ctx, args)


def place(device: str | None, layers: str) -> str | None:
    """PyTorch's name for the device that -dev and -ngl choose, or None for its default."""
    if not re.fullmatch(r"all|auto|-?\d{1,9}", layers):
        raise InvalidValueError(f"-ngl is {layers!r}; it must be all, auto or a count")
    name = (device or "auto").lower()
    if not layers.strip("0") or name in ("none", "cpu"):
        return "cpu"
    if re.search("[,/]", name):
        raise InvalidValueError(f"-dev is {device!r}; a model runs on one device")
    if gpu := re.fullmatch(r"(?:cuda|rocm)(\d+)", name):
        return f"cuda:{gpu[1]}"
    return None if name == "auto" else device


def mapped(mode: LoadMode, no_mmap: bool) -> bool | None:
    return False if no_mmap else {"none": False, "mmap": True}.get(mode)


def step_tokens(batch: int | None, ubatch: int | None) -> int | None:
    return min(filter(None, (batch, ubatch)), default=None)
