"""Mends two faults of Inductor, each of which sends an operator's write to a view, such as `cache[1]`, astray."""

import inspect
from functools import cache
from typing import Any

import torch
from torch._inductor import lowering
from torch._inductor.virtualized import V


@cache
def mend_view_offsets() -> None:
    _read_symbolic_offsets()
    if "storage_offset_relative_to_input_storage" not in inspect.signature(lowering.as_strided).parameters:
        _count_an_inputs_offset_once()


def _read_symbolic_offsets() -> None:
    """With no lowering of its own, an offset that depends on dynamic shapes is taken as 0."""
    offset = torch.ops.aten.sym_storage_offset.default
    if offset not in lowering.lowerings or offset in lowering.fallbacks:
        lowering.lowerings[offset] = lambda view: lowering.sym_size(view, 0)  # which gives whatever the trace recorded


def _count_an_inputs_offset_once() -> None:
    """PyTorch 2.11 adds a view's offset in the storage to its input's address, which already holds the input's own."""
    as_strided = torch.ops.aten.as_strided.default
    original = lowering.lowerings[as_strided]

    def mended(x: Any, size: Any, stride: Any, storage_offset: Any = None) -> Any:
        node: Any = V.graph.current_node
        ours = any(getattr(user.target, "namespace", None) == "tilewave" for user in node.users)
        if ours and storage_offset is not None and node.args[0].op == "placeholder":
            own = node.args[0].meta["val"].storage_offset()
            storage_offset -= own.node.expr if isinstance(own, torch.SymInt) else own
        return original(x, size, stride, storage_offset)

    lowering.lowerings[as_strided] = mended
