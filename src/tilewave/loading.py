"""`load`: from a file, a folder or a Hugging Face id to a model that is ready to run."""

import os
from collections.abc import Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass, replace
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

from tilewave import checkpoints, models
from tilewave.checkpoints.checkpoint import Checkpoint
from tilewave.checkpoints.read_ahead import read_ahead
from tilewave.checkpoints.safetensors import SafetensorsCheckpoint
from tilewave.checkpoints.weights import WeightLoader
from tilewave.engine import caches, warm_up
from tilewave.engine.core import Engine
from tilewave.engine.native_runner import NativeRunner
from tilewave.engine.runner import Limits
from tilewave.errors import InvalidValueError, ModelError, UnsupportedError
from tilewave.formats.codec import FLOAT_TYPES
from tilewave.formats.qtensor import Stored
from tilewave.formats.table import Format
from tilewave.layers.cache import CacheFormat, cache_format, float_type
from tilewave.layers.decoder import Decoder
from tilewave.model import Model
from tilewave.runtime import arguments, memory
from tilewave.runtime.dispatch import check_backend
from tilewave.runtime.tensor_spec import FLOATS, type_name

_TYPES = {name: dtype for short, dtype in FLOAT_TYPES.items() if dtype in FLOATS for name in (short, type_name(dtype))}
MAX_STEP_TOKENS = 2**16
_META = torch.device("meta")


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
    cache_tokens: int | None = None,
    prefix_cache: bool = True,
    step_tokens: int | None = None,
) -> Model:
    """Load a language model: a GGUF file, a folder of safetensors, or a Hugging Face id.

    It goes to the GPU if there is one, in 16 bits, and else to the CPU in float32. `k_format` and `v_format` quantize
    the cache. `context` limits a sequence's tokens, by default to the trained length. docs/models.md has the rest.
    """
    check_backend(backend)
    k = None if k_format is None else cache_format("k_format", k_format)
    v = None if v_format is None else cache_format("v_format", v_format)
    context = None if context is None else arguments.integer("context", context, least=1)
    cache_tokens = None if cache_tokens is None else arguments.integer("cache_tokens", cache_tokens, least=1)
    step_tokens = (
        None if step_tokens is None else arguments.integer("step_tokens", step_tokens, least=1, most=MAX_STEP_TOKENS)
    )
    place = arguments.device(device)
    checkpoint = checkpoints.find(source, mmap)
    chosen = activation_type(dtype, place, checkpoint, [k, v])
    if isinstance(checkpoint, SafetensorsCheckpoint) and not models.architecture(checkpoint):
        native_only = {
            "cache_tokens needs": cache_tokens,
            "step_tokens needs": step_tokens,
            "k_format and v_format need": k or v,
        }
        if names := next((words for words, given in native_only.items() if given), None):
            raise UnsupportedError(f"{names} one of the architectures {', '.join(models.SAFETENSORS)}")
        return _load_in_transformers(checkpoint, place, chosen, context, backend)

    blueprint = Blueprint.of(checkpoint, place, chosen, backend)
    tokenizer = checkpoint.tokenizer()
    specs = blueprint.skeleton.cache_specs
    format = CacheFormat.of(k, v, specs, chosen)
    limits = Limits(context or blueprint.skeleton.config.trained_context, cache_tokens=cache_tokens)
    step_tokens = step_tokens or caches.step_tokens(specs, format, limits)
    limits = replace(limits, step_tokens=step_tokens, sequences=min(limits.sequences, step_tokens))
    steps = warm_up.first_steps(limits)
    runner = NativeRunner(blueprint.load(format, limits, steps + warm_up.later_steps(limits)), format, limits)
    if place.type == "cuda":
        if runner.attention_backend() != "torch":  # whose graphs take seconds each
            with memory.allocating("a pass of the model", 0, place, "use a smaller model or context"):
                runner.capture({runner.shape(*step) for step in steps})
        torch.cuda.synchronize(place)  # steps run on the default stream, and this may be another
    return Model(Engine(runner, prefix_cache=prefix_cache), tokenizer)


@dataclass(frozen=True)
class Blueprint:
    """A checkpoint that has been checked against its architecture, with nothing allocated yet."""

    architecture: models.Architecture
    skeleton: Decoder  # on the meta device
    weights: WeightLoader  # which knows what the skeleton asked for
    device: torch.device
    keep_quantized: bool

    @classmethod
    def of(cls, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, backend: str | None) -> "Blueprint":
        architecture = models.architecture(checkpoint)
        if architecture is None:
            name, known = checkpoint.settings.get("model_type"), ", ".join(models.known(checkpoint))
            raise ModelError(f"{checkpoint.description}: the architecture is {name!r:.40}; tilewave runs {known}")
        weights = WeightLoader(checkpoint, _META, dtype, keep_quantized=True, backend=backend)
        skeleton = architecture.build(weights)
        weights.report_the_rest()
        # PyTorch unpacks slowly, so without the kernels it is done once, if there is room.
        has_kernels = backend != "torch" and (device.type == "cuda" or backend is not None)
        has_room = weights.parameters * dtype.itemsize <= 0.6 * (memory.available(device) or 0)
        return cls(architecture, skeleton, weights, device, has_kernels or not has_room)

    def load(self, format: CacheFormat, limits: Limits, steps: Sequence[warm_up.Step]) -> Decoder:
        """Read the weights, and meanwhile compile the kernels of `steps`."""
        checked, dtype = self.weights, self.weights.dtype
        size = checked.loaded_bytes if self.keep_quantized else checked.parameters * dtype.itemsize
        advice = "use a smaller or more quantized model, or " + (
            "a 16-bit dtype" if dtype.itemsize > 2 else "another device"
        )
        with memory.allocating("the model", size, self.device, advice):
            builds = warm_up.begin_compiling(self.skeleton, format, limits, self.device, steps)
            console = Console(stderr=True)
            try:
                with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
                    decoder = self._read_weights(progress)
                    if builds:
                        for build in progress.track(as_completed(builds), len(builds), description="Compiling kernels"):
                            build.result()
            except BaseException:  # Python would wait for them at exit
                for build in builds:
                    build.cancel()
                raise
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # the buffers of repacking, which are larger than a step needs
        return decoder

    def _read_weights(self, progress: Progress) -> Decoder:
        checked = self.weights
        task = progress.add_task("Loading weights", total=checked.parameters)

        def counted(name: str) -> Stored:
            tensor = read(name)
            progress.advance(task, tensor.shape.numel())
            return tensor

        options: dict[str, Any] = {"keep_quantized": self.keep_quantized, "backend": checked.backend, "read": counted}
        with read_ahead(checked.checkpoint, checked.names, self.device) as read:
            return self.architecture.build(WeightLoader(checked.checkpoint, self.device, checked.dtype, **options))


def _load_in_transformers(
    checkpoint: SafetensorsCheckpoint,
    device: torch.device,
    dtype: torch.dtype,
    context: int | None,
    backend: str | None,
) -> Model:
    from tilewave.engine.transformers_runner import TransformersRunner  # transformers takes seconds to import

    return Model(Engine(TransformersRunner(checkpoint, device, dtype, context, backend)), checkpoint.tokenizer())


def activation_type(
    dtype: Any, device: torch.device, checkpoint: Checkpoint, cache: Sequence[Format | None]
) -> torch.dtype:
    """Float16 rounds eight times as finely as bfloat16. A model that was saved in bfloat16 may need its range."""
    if dtype is not None:
        if str(dtype).removeprefix("torch.") not in _TYPES:
            raise InvalidValueError(f"dtype is {dtype!r}; it must be float16, bfloat16 or float32")
        return _TYPES[str(dtype).removeprefix("torch.")]
    if device.type == "cpu":
        return torch.float32
    stored = checkpoint.settings.get("dtype", checkpoint.settings.get("torch_dtype"))
    wide_range = stored == "bfloat16" if checkpoint.is_gguf else stored != "float16"
    if architecture := models.architecture(checkpoint):
        wide_range |= architecture.overflows_float16
    has_bfloat16 = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    of_cache = float_type([format for format in cache if format])
    return of_cache or (torch.bfloat16 if wide_range and has_bfloat16 else torch.float16)
