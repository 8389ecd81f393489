"""The flags of the commands that load a model, in llama.cpp's spellings."""

import inspect
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from enum import StrEnum
from functools import wraps
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from tilewave.cli import driver, ignored_flags
from tilewave.cli.output import note
from tilewave.errors import InvalidValueError, ModelError, NoSuchModelError

if TYPE_CHECKING:
    from tilewave.loading.options import LoadOptions
    from tilewave.model import Model


class LoadMode(StrEnum):
    auto = "auto"
    none = "none"
    mmap = "mmap"


class FlashAttention(StrEnum):
    """Only `bench` can time attention that is not fused."""

    on = "on"
    auto = "auto"
    one = "1"


class DraftType(StrEnum):
    none = "none"
    mtp = "draft-mtp"
    simple = "draft-simple"
    dflash = "draft-dflash"
    ngram = "ngram-simple"


MODEL = ("-m", "--model", "-hf", "--hf-repo")

EXAMPLE = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SOURCE = "A GGUF file, a folder, or a Hugging Face id[:quant]."

Source = Annotated[str, Option(*MODEL, help=_SOURCE)]
ModelsFolder = Annotated[
    Path | None,
    Option("--models-dir", envvar="TILEWAVE_MODELS_DIR", exists=True, file_okay=False, help="A folder of models."),
]
KFormat = Annotated[str | None, Option("-ctk", "--cache-type-k", help="The KV cache's format, such as q8_0 or q4_0.")]
VFormat = Annotated[str | None, Option("-ctv", "--cache-type-v", help="The KV cache's format, such as q8_0 or q4_0.")]
Threads = Annotated[int | None, Option("-t", "--threads", min=1, help="CPU threads.")]
DraftTokens = Annotated[
    int | None, Option("--spec-draft-n-max", min=1, max=15, help="A fixed length of draft; by default it adapts.")
]
Flash = Annotated[FlashAttention, Option("-fa", "--flash-attn", help="It is always on.")]

_MIB = 2**20
_ALL = 2**20  # layers


@dataclass
class ModelFlags:
    """The model of `run` or `serve`."""

    argument: Annotated[str | None, Argument(metavar="MODEL", help=f"{_SOURCE} Or a name from `tilewave models`.")] = (
        None
    )
    model: Annotated[str | None, Option(*MODEL, help="The same as MODEL.")] = None
    folder: ModelsFolder = None

    @property
    def name(self) -> str | None:
        if self.argument is not None and self.model is not None:
            raise InvalidValueError(f"{self.argument!r:.60} is a second model; a prompt goes after -p")
        return self.argument or self.model

    def load(self, options: "LoadOptions") -> "Model":
        from tilewave.loading import catalog, load_with

        name = self.name or ""
        local = catalog.in_folder(self.folder) if self.folder and not os.path.exists(name) else {}  # noqa: PTH110
        try:
            model = load_with(local.get(name, name), options)
        except NoSuchModelError as error:
            near = catalog.nearest(name, list(catalog.scan(self.folder)))
            advice = f"Type a name from `tilewave models`, a path, or an id such as {EXAMPLE}"
            raise ModelError(f"{str(error).rstrip('.')}. {f'Did you mean {near}?' if near else advice}") from None
        if model.placement:
            note(model.placement)
        return model


@dataclass
class DeviceFlags:
    """Where a model runs, and in what type."""

    device: Annotated[str | None, Option("-dev", "--device", help="Such as cpu, cuda:1, CUDA0 or ROCm0.")] = None
    layers: Annotated[
        str,
        Option("-ngl", "--n-gpu-layers", "--gpu-layers", help="Layers on the GPU: auto, all or a count; 0 is the CPU."),
    ] = "auto"
    cpu_experts: Annotated[bool, Option("-cmoe", "--cpu-moe", help="Keep all routed experts in host memory.")] = False
    cpu_expert_layers: Annotated[
        int | None, Option("-ncmoe", "--n-cpu-moe", min=0, help="Keep those of the first N layers there.")
    ] = None
    gpu_memory: Annotated[str | None, Option("--gpu-memory", help="The most to take on the GPU, such as 12G.")] = None
    split: Annotated[str | None, Option("-ts", "--tensor-split", help="Each GPU's share of the layers, as in 3,1.")] = (
        None
    )
    dtype: Annotated[str | None, Option("--dtype", help="float16, bfloat16 or float32.")] = None
    activation_bits: Annotated[
        int | None,
        Option("--activation-bits", help="8 or 16, for matmuls with quantized weights; by default the faster."),
    ] = None
    backend: Annotated[str | None, Option("--backend", help="Force hopper, triton, cpu or torch.")] = None

    def options(self, threads: int | None = None, **more: Any) -> "LoadOptions":
        """This imports PyTorch, and sets its threads."""
        device = place(self.device, self.layers)
        driver.begin_starting(device)
        import torch

        from tilewave.loading.options import LoadOptions

        if threads:
            torch.set_num_threads(threads)
        count = None if self.layers in ("auto", "-1") else _ALL if self.layers[0] in "a-" else int(self.layers)
        expert_layers = _ALL if self.cpu_experts else self.cpu_expert_layers
        placement: dict[str, Any] = {
            "gpu_layers": count,
            "cpu_expert_layers": expert_layers,
            "gpu_memory": self.gpu_memory,
        }
        if self.split is not None:
            if not re.fullmatch(r"\d+(\.\d+)?([,/]\d+(\.\d+)?)*", self.split):
                raise InvalidValueError(f"-ts is {self.split!r:.40}; it must be each GPU's share, as in 3,1")
            placement["tensor_split"] = list(map(float, re.split("[,/]", self.split)))
        return LoadOptions(
            device=device,
            dtype=self.dtype,
            activation_bits=self.activation_bits,
            backend=self.backend,
            **placement,
            **more,
        )


@dataclass
class LoadFlags(DeviceFlags):
    """All that `run` and `serve` say about loading."""

    context: Annotated[int, Option("-c", "--ctx-size", min=0, help="Most tokens in a sequence; 0 for the model's.")] = 0
    batch: Annotated[int | None, Option("-b", "--batch-size", min=1, help="The smaller of -b and -ub is one step.")] = (
        None
    )
    ubatch: Annotated[int | None, Option("-ub", "--ubatch-size", min=1)] = None
    k_format: KFormat = None
    v_format: VFormat = None
    cache_ram: Annotated[
        int | None, Option("-cram", "--cache-ram", min=-1, help="MiB of host memory for idle prompts; -1 for no limit.")
    ] = None
    draft_type: Annotated[DraftType | None, Option("--spec-type", help="By default the model's draft and lookup.")] = (
        None
    )
    draft_model: Annotated[
        str | None, Option("-md", "--model-draft", "-hfd", help="A smaller model, or a draft made for this one.")
    ] = None
    draft_tokens: DraftTokens = None
    mmproj: Annotated[
        str | None, Option("-mm", "--mmproj", help="The vision tower; by default the one beside the model.")
    ] = None
    no_mmproj: Annotated[bool, Option("--no-mmproj", help="Fetch and load no vision tower.")] = False
    threads: Threads = None
    load_mode: Annotated[
        LoadMode, Option("-lm", "--load-mode", help="none reads a GGUF file; the default on ROCm.")
    ] = LoadMode.auto
    mmap: Annotated[int | None, Option("--mmap", min=0, max=1, help="0 is -lm none, and 1 is -lm mmap.")] = None
    no_mmap: Annotated[bool, Option("--no-mmap", help="The same as -lm none.")] = False
    flash: Flash = FlashAttention.on

    def load_options(self, **more: Any) -> "LoadOptions":
        mapped = {"none": False, "mmap": True}.get(self.load_mode) if self.mmap is None else bool(self.mmap)
        return self.options(
            self.threads,
            context=self.context or None,
            step_tokens=min(filter(None, (self.batch, self.ubatch)), default=None),
            k_format=self.k_format,
            v_format=self.v_format,
            cache_ram=sys.maxsize if self.cache_ram == -1 else self.cache_ram and self.cache_ram * _MIB,
            draft=self._draft(),
            draft_tokens=self.draft_tokens,
            mmproj=False if self.no_mmproj else self.mmproj,
            mmap=False if self.no_mmap else mapped,
            **more,
        )

    def _draft(self) -> str | None:
        kind = self.draft_type
        if self.draft_model and kind in (DraftType.none, DraftType.ngram):
            raise InvalidValueError(f"--spec-type {kind} uses no draft model, and -md names one")
        if not self.draft_model and kind in (DraftType.simple, DraftType.dflash):
            raise InvalidValueError(f"--spec-type {kind} needs -md")
        return self.draft_model or {None: "auto", DraftType.mtp: "mtp", DraftType.ngram: "ngram"}.get(kind)


@dataclass
class SamplingFlags:
    """The fields are those of `SamplingOptions`."""

    temperature: Annotated[
        float | None, Option("--temp", "--temperature", min=0, help="0 takes the likeliest token.")
    ] = None
    top_k: Annotated[int | None, Option("--top-k", min=0, help="0 keeps all.")] = None
    top_p: Annotated[float | None, Option("--top-p", min=0, max=1)] = None
    min_p: Annotated[float | None, Option("--min-p", min=0, max=1)] = None
    repetition_penalty: Annotated[float | None, Option("--repeat-penalty", help="1 is none.")] = None
    presence_penalty: Annotated[float | None, Option("--presence-penalty")] = None
    frequency_penalty: Annotated[float | None, Option("--frequency-penalty")] = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer a parameter that is a record of flags as those flags."""
    parameters = inspect.signature(command).parameters.values()
    groups = {
        one.name: one.annotation
        for one in parameters
        if isinstance(one.annotation, type) and is_dataclass(one.annotation)
    }
    flags = [one for one in parameters if one.name not in groups]
    flags += [field for group in groups.values() for field in inspect.signature(group).parameters.values()]

    @wraps(command)
    def expanded(**values: Any) -> None:
        records = {
            name: group(**{field.name: values.pop(field.name) for field in fields(group)})
            for name, group in groups.items()
        }
        command(**values, **records)

    expanded.__signature__ = inspect.Signature([one.replace(kind=one.KEYWORD_ONLY) for one in flags])  # type: ignore[attr-defined]
    expanded.__annotations__ = {one.name: one.annotation for one in flags}
    return expanded


class WholeFlags(TyperCommand):
    """Drops the ignored flags, and names any other that the command lacks: the parser takes `-sm x` for `-s m`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        kept, ignored = list[str](), ignored_flags.OF_COMMANDS.get(self.name or "", {})
        takes_value = {
            name: not getattr(param, "is_flag", False) for param in self.params for name in param.opts if name[0] == "-"
        }
        words = iter(args)
        for word in words:
            name = word.partition("=")[0]
            if name in ignored:
                value = word.partition("=")[2] or (next(words, "") if ignored[name] else "")
                if not re.fullmatch(ignored[name], value):
                    ctx.fail(f"tilewave has no {name} {value}")
            elif name not in takes_value and re.fullmatch(r"-[A-Za-z][A-Za-z-]+", name):
                ctx.fail(f"No such option: {name}")
            else:
                kept += [word, *islice(words, bool(takes_value.get(word)))]
        return super().parse_args(ctx, kept)


def place(device: str | None, layers: str) -> str | None:
    """PyTorch's name for the device that -dev and -ngl choose, or None for its default."""
    if not re.fullmatch(r"all|auto|-?\d{1,9}", layers):
        raise InvalidValueError(f"-ngl is {layers!r}; it must be all, auto or a count")
    name = (device or "auto").lower()
    if not layers.strip("0") or name in ("none", "cpu"):
        return "cpu"
    if re.search("[,/]", name):
        raise InvalidValueError(f"-dev is {device!r}; name one device, or split the model with -ts")
    if gpu := re.fullmatch(r"(?:cuda|rocm)(\d+)", name):
        return f"cuda:{gpu[1]}"
    return None if name == "auto" else device
