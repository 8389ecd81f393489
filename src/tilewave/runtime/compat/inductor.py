"""Mends two faults of Inductor, each of which sends an operator's write to a view, such as `cache[1]`, astray.

Inductor has one table of lowerings for the process. The mended ones change only a graph with an operator of tilewave's.
"""

import inspect
from functools import cache
from typing import Any

import torch

from tilewave.runtime.compat import private_names
from tilewave.runtime.compat.pytorch import TESTED

with private_names("PyTorch", torch.__version__, TESTED):
    from torch._inductor import lowering
    from torch._inductor.virtualized import V


def _is_ours(node: Any) -> bool:
    return getattr(node.target, "namespace", None) == "tilewave"


@cache
def mend_view_offsets() -> None:
    _read_symbolic_offsets()
    if "storage_offset_relative_to_input_storage" not in inspect.signature(lowering.as_strided).parameters:
        _count_an_inputs_offset_once()


def _read_symbolic_offsets() -> None:
    """With no lowering of its own, an offset that depends on dynamic shapes is taken as 0."""
    offset = torch.ops.aten.sym_storage_offset.default
    if offset in lowering.lowerings and offset not in lowering.fallbacks:
        return
    original = lowering.lowerings.get(offset) or lowering.fallback_handler(offset, add_to_fallback_set=False)

    def mended(view: Any) -> Any:
        node: Any = V.graph.current_node
        if any(map(_is_ours, node.graph.nodes)):
            return lowering.sym_size(view, 0)  # which gives whatever the trace recorded
        return original(view)

    lowering.lowerings[offset] = mended


def _count_an_inputs_offset_once() -> None:
    """PyTorch 2.11 adds a view's offset in the storage to its input's address, which already holds the input's own."""
    as_strided = torch.ops.aten.as_strided.default
    original = lowering.lowerings[as_strided]

    def mended(x: Any, size: Any, stride: Any, storage_offset: Any = None) -> Any:
        node: Any = V.graph.current_node
        ours = any(map(_is_ours, node.users))
        if ours and storage_offset is not None and node.args[0].op == "placeholder":
            base_offset = node.args[0].meta["val"].storage_offset()
            storage_offset -= base_offset.node.expr if isinstance(base_offset, torch.SymInt) else base_offset
        return original(x, size, stride, storage_offset)

    lowering.lowerings[as_strided] = mended
