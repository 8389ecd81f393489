"""`embed`: looks up tokens' rows in a table of any format, for a model."""

import torch
from torch import Tensor

from tilewave.formats.qtensor import Stored, unwrapped
from tilewave.ops.embed import eager
from tilewave.ops.embed.problem import check
from tilewave.runtime.backends import Backend, Llvm, Torch, Triton
from tilewave.runtime.dispatch import Op

_BACKENDS: list[Backend] = [Triton(f"{__name__}.portable"), Llvm(f"{__name__}.cpu"), Torch(eager.run)]
_EMBED = Op("embed", check, _BACKENDS)


def embed(table: Stored, tokens: Tensor, dtype: torch.dtype, *, backend: str | None = None) -> Tensor:
    """table [vocabulary, N] and tokens [T] -> [T, N]. A token outside the table reads the nearest row."""
    return _EMBED({"table": unwrapped(table), "tokens": tokens}, dtype, backend)["out"]
