"""The one file that knows Triton's private names, and how they differ between versions.

A launch is compiled by the same function whether its GPU is present or not, so what is audited is what runs.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, code_generator, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime import interpreter
from triton.runtime.jit import create_function_from_signature

from tilewave.runtime.launch import Launch, map_arguments
from tilewave.target import Target

VERSION: str = triton.__version__
INTERPRETING: bool = triton.knobs.runtime.interpret

_loaded: dict[tuple[int, str], Any] = {}


def _stand_in(argument: Any) -> Any:
    """Triton builds another binary for an integer that is 1 or a multiple of 16. Show it one that is neither."""
    if type(argument) is int:
        return 3 if -(2**31) <= argument < 2**31 else 2**32 + 3
    return argument


@cache
def _binder(kernel: Any, target: Target) -> tuple[Any, Any, Any]:
    vendor, arch = ("hip", target.name) if target.is_amd else ("cuda", target.capability)
    gpu = GPUTarget(vendor, arch, target.wave_size)
    backend = make_backend(gpu)
    return gpu, backend, create_function_from_signature(kernel.signature, kernel.params, backend)


def _bind(launch: Launch, target: Target) -> tuple[Any, Any, Any]:
    arguments = (
        argument if parameter.is_constexpr else map_arguments(_stand_in, argument)
        for parameter, argument in zip(launch.kernel.params, launch.arguments, strict=True)
    )
    return _binder(launch.kernel, target)[2](*arguments, **launch.options)


def identity(launch: Launch, target: Target) -> str:
    """Equal for two launches exactly when they share a binary."""
    return f"{launch.kernel.cache_key} {target.name} {_bind(launch, target)[1:]}"


def build(launch: Launch, target: Target) -> Any:
    """Compile a launch, or fetch it from Triton's cache on disk. Needs no GPU."""
    kernel = launch.kernel
    gpu, backend, _ = _binder(kernel, target)
    options, *signature = kernel._pack_args(backend, dict(launch.options), *_bind(launch, target))
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, *signature)
    return triton.compile(source, target=gpu, options=options.__dict__)


def load(launches: Sequence[Launch], target: Target, device: int) -> list[Any]:
    """The launches' binaries, loaded on the current device. New ones are compiled side by side."""
    keys = [(device, identity(launch, target)) for launch in launches]
    new = {key: launch for key, launch in zip(keys, launches, strict=True) if key not in _loaded}
    if new:
        with ThreadPoolExecutor(len(new)) as pool:
            for key, binary in zip(new, pool.map(lambda launch: build(launch, target), new.values()), strict=True):
                binary._init_handles()
                _loaded[key] = binary
    return [_loaded[key] for key in keys]


def starter(binary: Any, grid: tuple[int, ...]) -> Callable[[int, tuple[Any, ...]], None]:
    """A function of (stream, arguments) that starts a loaded binary. Pointers may be given as integers."""
    x, y, z = (*grid, 1, 1)[:3]
    run, function, metadata = binary.run, binary.function, binary.packed_metadata
    if VERSION.startswith("3.6") and getattr(run, "global_scratch_size", None) == 0 == run.profile_scratch_size:
        # With no scratch to allocate, the Python layer around CUDA's launcher only adds time.
        launch, rest = run.launch, (function, False, run.launch_pdl, None, None, metadata, None, None, None)
        return lambda stream, arguments: launch(x, y, z, stream, *rest, *arguments)
    return lambda stream, arguments: run(x, y, z, stream, function, metadata, None, None, None, *arguments)


def _mend_nested_constants() -> None:
    """Triton 3.6 sets a constant in a nested tuple and leaves the outer types stale, so after a loop it reads None."""

    def set_and_retype(outer: Any, path: tuple[int, ...], value: Any) -> None:
        if len(path) > 1:
            set_and_retype(outer[path[0]], path[1:], value)
            value = outer[path[0]]
        outer._setitem(path[0], value)

    code_generator.set_iterable_path = set_and_retype


def _mend_loop_bounds() -> None:
    """Triton 3.6's interpreter calls int() on a one-element array, which NumPy refuses from 2.4 on."""
    patch = interpreter._patch_lang_tensor

    def patch_and_mend(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_and_mend


def _patch_language_once() -> None:
    """The interpreter patches the whole language again at each call of a device function, which is most of its time."""
    call = interpreter.InterpretedFunction.__call__

    def call_directly(function: Any, *args: Any, **kwargs: Any) -> Any:
        ours = function.fn.__module__.startswith("tilewave.")
        return function.rewrite()(*args, **kwargs) if ours else call(function, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call_directly


def _skip_unread_checks() -> None:
    """The interpreter spends half its time on overflow checks, whose verdict it drops unless it is debugging."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


if hasattr(code_generator, "set_iterable_path"):
    _mend_nested_constants()
if INTERPRETING:
    _patch_language_once()
    _skip_unread_checks()
    if VERSION.startswith("3.6"):
        _mend_loop_bounds()
