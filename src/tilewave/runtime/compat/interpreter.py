"""Mends and speeds up Triton's interpreter, for as long as it runs one of tilewave's kernels."""

import operator
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

from tilewave.runtime.compat.compiler import VERSION, triton_names

with triton_names():
    from triton.language import block_type, int1, tensor
    from triton.runtime import interpreter

    _call = interpreter.InterpretedFunction.__call__
    _patch_tensor = interpreter._patch_lang_tensor
    _builder = interpreter.interpreter_builder
    _splat = _builder.create_splat
    _numpy_type = interpreter._get_np_dtype
    _start_block_type, _start_tensor = block_type.__init__, tensor.__init__

_one_at_a_time = threading.Lock()  # the interpreter keeps the running program's number in a global
_patched_for: set[str] = set()  # the modules of Triton's own functions that the running launch has called
_derived: dict[Hashable, Any] = {}


def _patch_tensor_with_index(tensor: Any, scope: Any) -> None:
    """Triton 3.6 calls int() on a one-element array for a loop's bound, which NumPy refuses from 2.4 on."""
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _splat_keeping_bools(shape: Any, scalar: Any) -> Any:
    """A comparison is labelled with its operands' type, so it spreads to integers, which 3.9 refuses as a mask."""
    return _splat(shape, interpreter.TensorHandle(scalar.data, int1) if scalar.data.dtype == bool else scalar)


def _call_directly(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Triton patches the whole language again at each call of a device function, which is most of its time."""
    module = function.fn.__module__
    if module.startswith("tilewave.") or module in _patched_for:
        return function.rewrite()(*args, **kwargs)
    _patched_for.add(module)
    return _call(function, *args, **kwargs)


def _remembered(key: Hashable, work_out: Callable[[], Any]) -> Any:
    """Triton derives the same few types and shapes for each operation. Keys hold names, as some types have no hash."""
    if key not in _derived:
        _derived[key] = work_out()
    return _derived[key]


def _attributes(start: Callable[..., None], instance: Any, *arguments: Any) -> dict[str, Any]:
    start(instance, *arguments)
    return dict(vars(instance))


def _known_block_type(self: Any, element_ty: Any, shape: Any) -> None:
    key = (element_ty.name, *map(operator.index, shape))
    vars(self).update(_remembered(key, lambda: _attributes(_start_block_type, self, element_ty, shape)))


def _tensor_of_known_type(self: Any, handle: Any, type: Any) -> None:
    vars(self).update(_remembered(type.name, lambda: _attributes(_start_tensor, self, None, type)), handle=handle)


def _known_numpy_type(type: Any) -> Any:
    return _remembered(("numpy", type.name), lambda: _numpy_type(type))


def launch(kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...]) -> None:
    _patched_for.clear()  # Triton undoes some of its patches after each launch
    kernel[grid](*arguments)


@contextmanager
def mended() -> Iterator[None]:
    with _one_at_a_time, ExitStack() as patches:
        # Half the time goes to overflow checks, whose verdict is dropped unless Triton is debugging.
        unchecked = replace(_builder.options, sanitize_overflow=_builder.options.debug)
        patches.enter_context(mock.patch.object(_builder, "options", unchecked))
        patches.enter_context(mock.patch.object(interpreter.InterpretedFunction, "__call__", _call_directly))
        patches.enter_context(mock.patch.object(_builder, "create_splat", _splat_keeping_bools))
        patches.enter_context(mock.patch.object(block_type, "__init__", _known_block_type))
        patches.enter_context(mock.patch.object(tensor, "__init__", _tensor_of_known_type))
        patches.enter_context(mock.patch.object(interpreter, "_get_np_dtype", _known_numpy_type))
        if VERSION.startswith("3.6"):
            patches.enter_context(mock.patch.object(interpreter, "_patch_lang_tensor", _patch_tensor_with_index))
        yield
