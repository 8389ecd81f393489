"""Runs the code that Triton compiles for an AMD chip on CPU tensors, in NumPy.

It checks that each access stays in its tensor, that no register is used before its wait, and that no waves race in LDS.
It knows nothing of time, of hazards between arithmetic instructions, or of the driver.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from typing import Any

import torch
import triton.language as tl

from tilewave import target as targets
from tilewave.errors import InvalidValueError, UnsupportedError
from tilewave.runtime import dispatch, replay
from tilewave.runtime.compat import compiler
from tilewave.runtime.launch import Launch
from tilewave.runtime.tensor_spec import TensorSpec
from tilewave.target import Target
from tilewave.tools.emulator.launcher import Argument, Kernel

_kernel = lru_cache(maxsize=64)(Kernel)


def emulated(name: str) -> Target:
    target = targets.named(name)
    if not name.startswith(("gfx11", "gfx12", "gfx94")):
        raise InvalidValueError(f"target is {name!r}; the emulator runs gfx11 and gfx12 chips, and gfx942")
    if compiler.INTERPRETING:
        raise UnsupportedError("the emulator needs compiled kernels; unset TRITON_INTERPRET")
    return target


def emulating(target: Target) -> AbstractContextManager[object]:
    """In this block, ops are planned for `target` and their kernels are emulated."""
    return dispatch.standing_in(target, partial(replay.run_on_host, partial(_start, target)))


def _start(target: Target, launch: Launch, arguments: tuple[Any, ...]) -> None:
    binary = compiler.build(launch, target)
    kernel = _kernel(binary.asm["amdgcn"], target, binary.metadata.num_warps, binary.metadata.shared)
    given = (
        argument
        for argument, parameter in zip(arguments, launch.kernel.params, strict=True)
        if not parameter.is_constexpr
    )
    kernel.launch(launch.grid, list(_flatten(tuple(given))))


def _flatten(argument: Any) -> Iterator[Argument]:
    if isinstance(argument, tuple):
        for member in argument:
            yield from _flatten(member)
    elif isinstance(argument, torch.Tensor):
        storage = torch.empty(0, dtype=torch.uint8).set_(argument.untyped_storage())
        start = int(argument.storage_offset()) * argument.itemsize
        yield storage[start:][: TensorSpec.of("", argument).ptr_range()].numpy()
    elif argument is not None and not isinstance(argument, tl.constexpr):
        yield argument
