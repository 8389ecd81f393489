"""`load`: from a folder or a Hugging Face id to a model that is ready to run."""

import os
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

from tilewave.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from tilewave.models import config as configs
from tilewave.models.checkpoint import Checkpoint
from tilewave.models.memory import allocating
from tilewave.models.model import Model
from tilewave.models.text import Tokenizer
from tilewave.runtime import arguments
from tilewave.runtime.buffer import FLOATS, FP8, type_name
from tilewave.runtime.dispatch import check_backend

_SHORT_NAMES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
_TYPES = _SHORT_NAMES | {type_name(dtype): dtype for dtype in FLOATS}


def load(
    source: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    k_format: str | None = None,
    v_format: str | None = None,
    context: int | None = None,
    backend: str | None = None,
) -> Model:
    """Load a Llama, Mistral, Qwen2 or Qwen3 model from a folder of safetensors or a Hugging Face id.

    It goes to the GPU if there is one, in the checkpoint's 16-bit type, and else to the CPU in float32. `k_format` and
    `v_format` are "f8_e4m3" for an FP8 cache. `context` limits a sequence's tokens, by default to the trained length.
    """
    if not isinstance(source, str | os.PathLike):
        raise InvalidTypeError(f"source is {type(source).__name__}; it must be a folder or a Hugging Face id")
    check_backend(backend)
    place, checkpoint = arguments.device(device), Checkpoint(os.fspath(source))
    config = configs.from_transformers(checkpoint.read_json("config.json"))
    weight_type = _weight_type(dtype, place, config)
    cache_types = _cache_type("k_format", k_format, weight_type), _cache_type("v_format", v_format, weight_type)
    context = config.trained_context if context is None else arguments.integer("context", context, least=1)
    parameters = checkpoint.open_weights()

    advice = "use a smaller model" + (" or a 16-bit dtype" if weight_type.itemsize > 2 else " or another device")
    console = Console(stderr=True)
    with (
        allocating("the model", parameters * weight_type.itemsize, place, advice),
        Progress(console=console, transient=True, disable=not console.is_terminal) as progress,
    ):
        task = progress.add_task("Loading weights", total=parameters)
        decoder = checkpoint.decoder(config, place, weight_type, backend, lambda count: progress.advance(task, count))
    declared = (config.source, checkpoint.read_json("generation_config.json", required=False))
    tokenizer = Tokenizer(checkpoint.folder, [values.get("eos_token_id") for values in declared])
    return Model(decoder, tokenizer, context, cache_types)


def _weight_type(dtype: Any, device: torch.device, config: configs.Config) -> torch.dtype:
    if dtype is None:
        if device.type == "cpu":
            return torch.float32
        stored = config.source.get("dtype", config.source.get("torch_dtype"))
        has_bfloat16 = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bfloat16 and stored != "float16" else torch.float16
    if str(dtype).removeprefix("torch.") not in _TYPES:
        raise InvalidValueError(f"dtype is {dtype!r}; it must be float16, bfloat16 or float32")
    return _TYPES[str(dtype).removeprefix("torch.")]


def _cache_type(name: str, given: str | None, weight_type: torch.dtype) -> torch.dtype:
    dtype = weight_type if given is None else (_TYPES | {"f8_e4m3": FP8}).get(str(given).lower())
    if dtype is None or dtype not in (weight_type, FP8):
        raise UnsupportedError(
            f"{name} is {given!r}; it must be f8_e4m3 or the model's dtype, {type_name(weight_type)}"
        )
    return dtype
