"""The `torch` back end of `embed`."""

from tilewave.formats.qtensor import values_of
from tilewave.ops.embed.problem import Lookup
from tilewave.runtime.tensor_spec import Tensors


def run(problem: Lookup, tensors: Tensors) -> None:
    table = tensors["table"]
    tensors["out"] = values_of(table[tensors["tokens"].clamp(0, len(table) - 1)], problem.out.dtype)
