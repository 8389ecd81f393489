"""`embed`: looks up tokens' rows in a table of any format, for a model."""

from types import ModuleType

import torch
from torch import Tensor

from tilewave.formats.qtensor import Stored, unwrapped
from tilewave.ops.embed import eager
from tilewave.ops.embed.problem import check
from tilewave.runtime.dispatch import Op


def _portable() -> ModuleType:
    from tilewave.ops.embed import portable

    return portable


_EMBED = Op("embed", check, {"triton": _portable}, eager.run)


def embed(table: Stored, tokens: Tensor, dtype: torch.dtype, *, backend: str | None = None) -> Tensor:
    """table [vocabulary, N] and tokens [T] -> [T, N]. A token outside the table reads the nearest row."""
    return _EMBED({"table": unwrapped(table), "tokens": tokens}, dtype, backend)["out"]
