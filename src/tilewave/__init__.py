"""An LLM inference engine, and its attention, RoPE and quantized kernels.

The public interface is the names in `__all__` and the modules `tilewave.flash_attn` and `tilewave.distributed`. Every
other module is private. Each name is imported on first use, so that commands with no need for PyTorch do not load it.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from tilewave.errors import TilewaveError

if TYPE_CHECKING:
    from tilewave.adapters.transformers import register_transformers
    from tilewave.flash_attn._registration import register_flash_attn
    from tilewave.formats.qtensor import QTensor, quantize
    from tilewave.loading import load
    from tilewave.model import Model
    from tilewave.ops.attention import attention, paged_attention, varlen_attention
    from tilewave.ops.cache import rope_and_write_kv, write_kv
    from tilewave.ops.experts import expert_linear
    from tilewave.ops.linear import linear
    from tilewave.ops.merge import merge_attention
    from tilewave.ops.recurrent import gated_delta_rule, gated_linear_attention, mamba2, rwkv6, rwkv7
    from tilewave.ops.rope import Rope, rope
    from tilewave.ops.sparse import sparse_attention
    from tilewave.ops.top_keys import top_keys
    from tilewave.runtime.dispatch import explain

__version__ = "0.1.0"

__all__ = [
    "Model",
    "QTensor",
    "Rope",
    "TilewaveError",
    "attention",
    "expert_linear",
    "explain",
    "gated_delta_rule",
    "gated_linear_attention",
    "linear",
    "load",
    "mamba2",
    "merge_attention",
    "paged_attention",
    "quantize",
    "register_flash_attn",
    "register_transformers",
    "rope",
    "rope_and_write_kv",
    "rwkv6",
    "rwkv7",
    "sparse_attention",
    "top_keys",
    "varlen_attention",
    "write_kv",
]

_HOMES = {
    "adapters.transformers": ("register_transformers",),
    "flash_attn._registration": ("register_flash_attn",),
    "formats.qtensor": ("QTensor", "quantize"),
    "loading": ("load",),
    "model": ("Model",),
    "ops.attention": ("attention", "paged_attention", "varlen_attention"),
    "ops.cache": ("rope_and_write_kv", "write_kv"),
    "ops.experts": ("expert_linear",),
    "ops.linear": ("linear",),
    "ops.merge": ("merge_attention",),
    "ops.sparse": ("sparse_attention",),
    "ops.top_keys": ("top_keys",),
    "ops.recurrent": ("gated_delta_rule", "gated_linear_attention", "mamba2", "rwkv6", "rwkv7"),
    "ops.rope": ("Rope", "rope"),
    "runtime.dispatch": ("explain",),
}


def __getattr__(name: str) -> object:
    if name in ("distributed", "flash_attn"):
        return _import_module(f"tilewave.{name}")
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(_import_module(f"tilewave.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'tilewave' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
