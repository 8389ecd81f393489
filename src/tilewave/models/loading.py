"""`load`: from a file, a folder or a Hugging Face id to a model that is ready to run."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

from tilewave.errors import InvalidTypeError, InvalidValueError, ModelError, UnsupportedError
from tilewave.formats.codec import FLOAT_TYPES
from tilewave.models import gguf, kv
from tilewave.models.checkpoint import Checkpoint
from tilewave.models.config import ARCHITECTURES
from tilewave.models.decoder import Decoder
from tilewave.models.engine import Native
from tilewave.models.memory import allocating, available
from tilewave.models.model import Model
from tilewave.models.synthetic import RandomModel
from tilewave.models.weights import Assembly, Source
from tilewave.runtime import arguments
from tilewave.runtime.buffer import FLOATS, type_name
from tilewave.runtime.dispatch import check_backend

_TYPES = {name: dtype for short, dtype in FLOAT_TYPES.items() if dtype in FLOATS for name in (short, type_name(dtype))}


def load(
    source: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    k_format: str | None = None,
    v_format: str | None = None,
    context: int | None = None,
    backend: str | None = None,
    mmap: bool | None = None,
) -> Model:
    """Load a language model: a GGUF file, a folder of safetensors, or a Hugging Face id.

    It goes to the GPU if there is one, in 16 bits, and else to the CPU in float32. `k_format` and `v_format` quantize
    the cache. `context` limits a sequence's tokens, by default to the trained length. docs/models.md has the rest.
    """
    check_backend(backend)
    named = {"k_format": k_format, "v_format": v_format}
    formats = [None if name is None else kv.cache_format(argument, name) for argument, name in named.items()]
    place, found = arguments.device(device), find(source, mmap)
    context = None if context is None else arguments.integer("context", context, least=1)
    if isinstance(found, Checkpoint) and found.settings.get("model_type") not in ARCHITECTURES:
        if any(formats):
            raise UnsupportedError(f"k_format and v_format need one of the architectures {', '.join(ARCHITECTURES)}")
        return _load_foreign(found, place, weight_type(dtype, place, found.settings, None), context, backend)
    config = found.config
    chosen = weight_type(dtype, place, config.source, kv.float_type([format for format in formats if format]))
    caching = kv.Caching.of(formats, config.head_size, chosen, place)
    decoder = load_decoder(found, place, chosen, backend)[0]
    return Model(Native(decoder, caching), found.tokenizer(), context or config.trained_context)


def _load_foreign(
    found: Checkpoint, device: torch.device, dtype: torch.dtype, context: int | None, backend: str | None
) -> Model:
    from tilewave.models.foreign import Foreign  # transformers takes seconds to import

    network = Foreign(found, device, dtype, backend)
    if context and context > network.trained_context:  # where a table of positions would end
        raise InvalidValueError(f"context is {context}; this model takes at most {network.trained_context}")
    return Model(network, found.tokenizer(), context or network.trained_context)


def find(source: Any, mmap: bool | None) -> Source:
    if not isinstance(source, str | os.PathLike):
        raise InvalidTypeError(f"source is {type(source).__name__}; it must be a path or a Hugging Face id")
    name = os.fspath(source)
    path = Path(name).expanduser()
    mmap = not torch.version.hip if mmap is None else mmap  # on ROCm, copying from mapped pages is reported to crawl
    if os.path.isdir(path):  # noqa: PTH112 (pathlib raises for a name that is too long)
        return Checkpoint(name)
    if os.path.exists(path) or name.lower().endswith(".gguf"):  # noqa: PTH110
        return gguf.GgufFile(path, mmap)
    if name.startswith("random:"):
        return RandomModel(name)
    repository, colon, quant = name.partition(":")
    return gguf.GgufFile(gguf.from_hub(repository, quant), mmap) if colon else Checkpoint(name)


def load_decoder(
    source: Source, device: torch.device, dtype: torch.dtype, backend: str | None
) -> tuple[Decoder, Assembly]:
    assembly = Assembly(source)
    if assembly.unused and isinstance(source, gguf.GgufFile):  # the model computes something that the decoder does not
        raise ModelError(f"{source.description} has a tensor that tilewave cannot use: {assembly.unused[0]!r:.80}")
    # PyTorch unpacks slowly, so without the kernels it is done once, if there is room.
    has_kernels = backend != "torch" and (device.type == "cuda" or backend is not None)
    packed = has_kernels or assembly.size(dtype, packed=False) > 0.6 * (available(device) or 0)
    advice = "use a smaller or more quantized model, or " + (
        "a 16-bit dtype" if dtype.itemsize > 2 else "another device"
    )
    console = Console(stderr=True)
    with (
        allocating("the model", assembly.size(dtype, packed), device, advice),
        Progress(console=console, transient=True, disable=not console.is_terminal) as progress,
    ):
        task = progress.add_task("Loading weights", total=assembly.parameters)
        return assembly.load(device, dtype, packed, backend, lambda count: progress.advance(task, count)), assembly


def weight_type(
    dtype: Any, device: torch.device, settings: Mapping[str, Any], of_cache: torch.dtype | None
) -> torch.dtype:
    if dtype is not None:
        if str(dtype).removeprefix("torch.") not in _TYPES:
            raise InvalidValueError(f"dtype is {dtype!r}; it must be float16, bfloat16 or float32")
        return _TYPES[str(dtype).removeprefix("torch.")]
    if device.type == "cpu":
        return torch.float32
    stored = settings.get("dtype", settings.get("torch_dtype"))
    has_bfloat16 = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    return of_cache or (torch.bfloat16 if has_bfloat16 and stored != "float16" else torch.float16)
