"""What CUDA graphs are to a GPU: a short step on a CPU is recorded once, and then replays as one call of compiled code.

PyTorch's ops in a step are seen as it dispatches them. Views need no replay, simple arithmetic becomes a kernel, and
any other op is called again from Python.
"""

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial, reduce
from math import prod
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from tilewave.ops.elementwise import elementwise
from tilewave.ops.elementwise.problem import Formula
from tilewave.ops.embed import embed
from tilewave.ops.linear import project
from tilewave.runtime.compat.pytorch import Interceptor, describe_operator
from tilewave.runtime.cpu.recording import Program, Recording, current, recording_into
from tilewave.runtime.launch import power_of_two
from tilewave.runtime.tensor_spec import FLOATS

_MOST_RECORDINGS = 256
_ALIGNMENT = 64


class CpuGraphs:
    """A step is recorded while it first runs. As with `Graphs`, all share one pool of memory, and keep no result."""

    def __init__(self) -> None:
        self._steps: OrderedDict[Hashable, tuple[Sequence[Callable[[], object]], list[Recording]]] = OrderedDict()
        self._pool = Pool()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._steps

    def __len__(self) -> int:
        return len(self._steps)

    def capture(self, key: Hashable, *parts: Callable[[], object]) -> None:
        self._steps[key] = parts, []
        if len(self._steps) > _MOST_RECORDINGS:
            self._steps.popitem(last=False)

    def replay(self, key: Hashable, part: int = 0) -> None:
        parts, recordings = self._steps[key]
        self._steps.move_to_end(key)
        if len(recordings) == len(parts):
            recordings[part].replay()
            return
        del recordings[part:]  # a later part needs the tensors of an earlier one that has really been called
        with recording_into(recording := Recording()), Interceptor(partial(_intercept, self._pool)):
            parts[part]()
        recording.catch_up()
        recordings.append(recording)

    def clear(self) -> None:
        self._steps.clear()


class Pool:
    """A block is lent again once its tensor is dropped, so a step's layers all work in the same few cache lines."""

    def __init__(self) -> None:
        self._free: dict[int, list[np.ndarray]] = defaultdict(list)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = prod(shape) * dtype.itemsize
        if not size:
            return torch.empty(shape, dtype=dtype, device="cpu")
        free = self._free[power_of_two(size)]
        block = free.pop() if free else np.empty(power_of_two(size) + _ALIGNMENT, np.uint8)
        lent = block[-block.ctypes.data % _ALIGNMENT :][:size]
        weakref.finalize(lent, free.append, block).atexit = False
        return torch.from_numpy(lent).view(dtype).view(shape)


def compiled(step: Callable[[], object], pool: Pool) -> Program:
    """A step that has only kernels, as one program. Nothing runs."""
    with recording_into(recording := Recording()), Interceptor(partial(_intercept, pool)):
        step()
    assert not recording.parts
    assert recording.waiting
    return recording.waiting


def _intercept(pool: Pool, interceptor: Interceptor, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    recording, (name, is_view) = current(), describe_operator(operator)
    if recording is None or (is_view and name != "lift_fresh"):  # which makes a constant that must be kept
        return operator(*args, **kwargs)
    if name == "empty":
        return pool.empty(args[0], kwargs.get("dtype") or torch.get_default_dtype())
    with interceptor:
        if (result := _as_kernels(name, args, kwargs)) is not None:
            return result
    recording.catch_up()
    result = operator(*args, **kwargs)
    recording.parts.append(partial(_call_again, partial(operator, *args, **kwargs), result))
    return result


def _as_kernels(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """The op's result, if tilewave's own ops can compute it."""
    if name == "index_select" and args[0].ndim == 2 and args[1] == 0 and args[0].dtype in FLOATS:
        return embed(args[0], args[2], args[0].dtype)
    if (
        name in ("mm", "bmm")
        and args[1].stride(-2) == 1
        and (name == "mm" or args[1].stride(0) == 0 or len(args[1]) == 1)
    ):
        rows, weight = args[0].flatten(0, -2), args[1].mT if name == "mm" else args[1][0].mT
        return project(rows, [weight]).view(*args[0].shape[:-1], -1)
    formula, options = name.removesuffix("_"), dict(kwargs)
    operands = list(args[0] if name == "cat" else args[1:2] if name == "copy_" else args)
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    if not tensors or not all(tensor.dtype in FLOATS and tensor.ndim for tensor in tensors):
        return None
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    if name == "cat":
        axis, shape = args[1] if args[1:] else 0, list(tensors[0].shape)
        sizes = [tensor.shape[axis] for tensor in tensors]
        shape[axis] = sum(sizes)
        joined = torch.empty(shape, dtype=dtype, device="cpu")
        for tensor, part in zip(tensors, joined.split(sizes, axis), strict=True):
            elementwise("copy", [tensor], part)
        return joined
    if name in ("_to_copy", "clone"):
        formula, dtype, options = "copy", kwargs.get("dtype") or dtype, {}
    if formula in ("add", "sub"):
        operands.append(options.pop("alpha", 1))
    if formula == "clamp" and (len(operands) < 3 or None in operands[1:]):
        return None
    if formula not in get_args(Formula) or options != ({"approximate": "tanh"} if formula == "gelu" else {}):
        return None
    shape = list(np.broadcast_shapes(*(tensor.shape for tensor in tensors)))
    out = args[0] if name.endswith("_") else torch.empty(shape, dtype=dtype, device="cpu")
    return elementwise(formula, operands, out) if out.dtype in FLOATS else None  # type: ignore[arg-type]


def _call_again(call: Callable[[], Any], recorded: Any) -> None:
    """Later kernels read the results where they first lay."""
    fresh = call()
    for old, new in zip(*([both] if isinstance(both, Tensor) else both for both in (recorded, fresh)), strict=True):
        if new is not old:
            old.copy_(new)
