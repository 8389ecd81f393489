"""Quantized safetensors. A scheme's reader turns a module's tensors into one weight, in one of ggml's formats.

Activations get their scales as they are rounded, so any that are stored for them are passed over.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tilewave.checkpoints.quantized import floats, integers
from tilewave.checkpoints.quantized.stored import Files, Weight
from tilewave.errors import ModelError

Reader = Callable[[Files, Mapping[str, Any]], Iterator[Weight]]

ACTIVATION_SCALES = re.compile(r"\.(input_scale|input_global_scale|input_zero_point|activation_scale|[kv]_scale)$")
_READERS: dict[str, tuple[Reader, ...]] = {
    "fp8": (floats.fp8,),
    "mxfp4": (floats.mxfp4,),
    "modelopt": (floats.fp8, floats.nvfp4),
    "awq": (integers.awq,),
    "gptq": (integers.gptq,),
    "compressed-tensors": (floats.fp8, floats.nvfp4, integers.compressed),
}
# The settings of each method that change how its tensors are read, with the values that tilewave reads.
_EXPECTED: dict[str, dict[str, tuple[Any, ...]]] = {
    "fp8": {"fmt": ("e4m3",)},
    "modelopt": {"quant_algo": ("FP8", "NVFP4")},
    "awq": {"version": ("gemm", "GEMM"), "bits": (4,), "backend": ("autoawq", "auto")},
    "gptq": {"checkpoint_format": ("gptq", "gptq_v2"), "bits": (4, 8)},
    "compressed-tensors": {
        "format": ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "nvfp4-pack-quantized"),
        "transform_config": ({},),
        "sparsity_config": ({},),
    },
}


def check(settings: Any) -> None:
    """Refuse a `quantization_config` by name, before any weight is fetched."""
    method = settings.get("quant_method") if isinstance(settings, dict) else settings
    if not isinstance(method, str) or method not in _READERS or not isinstance(settings, dict):
        raise ModelError(f"the weights are quantized by {method!r:.40}; tilewave reads {', '.join(_READERS)}")
    for key, allowed in _EXPECTED.get(method, {}).items():
        if (value := settings.get(key)) is not None and value not in allowed:
            reads = " or ".join(map(repr, allowed))
            raise ModelError(f"the weights are quantized by {method} with {key} {value!r:.40}; tilewave reads {reads}")


def fp8_activations(settings: Mapping[str, Any]) -> bool | None:
    """As `Checkpoint.fp8_activations`."""

    def is_fp8(group: Any, part: str) -> bool:
        scheme = group.get(part) if isinstance(group, dict) else None
        return isinstance(scheme, dict) and (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)

    if settings["quant_method"] == "fp8" or settings.get("quant_algo") == "FP8":
        return True
    groups = settings.get("config_groups")
    asked = [
        is_fp8(one, "input_activations")
        for one in (groups.values() if isinstance(groups, dict) else ())
        if is_fp8(one, "weights")
    ]
    return all(asked) if asked else None


def weights(files: Files, settings: Mapping[str, Any] | None) -> list[Weight]:
    """MXFP4 is known by its tensors' names, so it needs no settings."""
    readers = _READERS[settings["quant_method"] if settings else "mxfp4"]
    return [weight for reader in readers for weight in reader(files, settings or {})]
