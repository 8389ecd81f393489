"""Compiles, loads and starts kernels through Triton's private names.

A launch is compiled by the same function whether its GPU is present or not, so what is audited is what runs.
"""

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from hashlib import sha256
from subprocess import CalledProcessError
from types import CellType, FunctionType
from typing import Any

import triton

from tilewave.errors import UnsupportedError
from tilewave.runtime.compat import private_names
from tilewave.runtime.launch import Launch, map_arguments
from tilewave.runtime.tracing import Size
from tilewave.target import Target

VERSION: str = triton.__version__
triton_names = partial(private_names, "Triton", VERSION, "3.6 to 3.9")

with triton_names():
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, CompiledKernel, code_generator, make_backend
    from triton.experimental.gluon._runtime import GluonASTSource
    from triton.runtime.cache import get_cache_manager, triton_key
    from triton.runtime.jit import DependenciesFinder, JITFunction, create_function_from_signature

    INTERPRETING: bool = triton.knobs.runtime.interpret
    _pack_arguments = JITFunction._pack_args
    _load_on_current_device = CompiledKernel._init_handles

Start = Callable[[], None]
Grid = tuple[int, ...]

_builds: dict[tuple[int, str], Future[Any]] = {}  # by device and identity
_hashing = threading.Lock()


def _stand_in(argument: Any) -> Any:
    """Triton builds another binary for an integer that is 1 or a multiple of 16. Show it one that is neither."""
    if type(argument) in (int, Size):
        return 3 if -(2**31) <= argument < 2**31 else 2**32 + 3
    return argument


def _hashed(kernel: Any) -> Any:
    """The kernel, with its `cache_key` worked out.

    Triton 3.6 leaves out the constants of a callee that it has not hashed yet. A key would then depend on which kernels
    came before it, and another program would not find the binary in the cache.
    """
    if kernel.hash is None and VERSION.startswith("3.6."):
        with _mending:
            add = DependenciesFinder._update_hash
            DependenciesFinder._update_hash = lambda finder, callee: callee.cache_key and add(finder, callee)
            try:
                hash(kernel)
            finally:
                DependenciesFinder._update_hash = add
    return kernel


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
    return f"{_hashed(launch.kernel).cache_key} {target.name} {_bind(launch, target)[1:]}"


def build(launch: Launch, target: Target) -> Any:
    """Compile a launch, or fetch it from Triton's cache on disk. Needs no GPU."""
    kernel = _hashed(launch.kernel)
    gpu, backend, _ = _binder(kernel, target)
    options, *signature = _pack_arguments(kernel, backend, dict(launch.options), *_bind(launch, target))
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, *signature)
    with _nested_constants_mended():
        return triton.compile(source, target=gpu, options=options.__dict__)


def hash_triton() -> None:
    """Every build needs this, once in a process. It takes half a second, and mostly lets other threads run."""
    with _hashing:  # or each thread would hash all of Triton's files, while the weights wait for a core
        triton_key()


def _build_with_launcher(launch: Launch, target: Target, after: Future[Any] | None = None) -> Any:
    if after:
        after.exception()
    hash_triton()
    binary = build(launch, target)
    with _needing_a_c_compiler():  # under Triton 3.6
        triton.runtime.driver.active.launcher_cls(binary.src, binary.metadata)
    return binary


@contextmanager
def _needing_a_c_compiler() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, FileNotFoundError, CalledProcessError) as error:
        if isinstance(error, RuntimeError) and "C compiler" not in str(error):
            raise
        cause = "the compiler failed" if isinstance(error, CalledProcessError) else "there is no such compiler"
        raise UnsupportedError(
            f"Triton builds its launcher with a C compiler and Python's headers, and {cause}; install them, as with "
            "`sudo apt install gcc python3-dev`, or name a compiler in CC"
        ) from None


def _marker(identity: str) -> Any:
    """A place in Triton's cache, to note that a binary is there."""
    return get_cache_manager(sha256(f"{VERSION} {identity}".encode()).hexdigest())


def _build_in_child(launches: dict[str, Launch], target: Target) -> int:
    """Fork a process that only fills the cache on disk, and return its id. A failure there is met again here."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of PyTorch's idle threads
        child = os.fork()
    if child:
        return child
    try:
        for name, launch in launches.items():
            _build_with_launcher(launch, target)
            _marker(name).put("", "built", binary=False)
    finally:
        os._exit(0)


def _cores() -> int:
    return len(os.sched_getaffinity(0))


@cache
def _compilers() -> ThreadPoolExecutor:
    with _needing_a_c_compiler():
        triton.runtime.driver.active.get_current_target()  # the driver is made on first use, which is not thread-safe
    return ThreadPoolExecutor(_cores(), "tilewave-compiler")


def begin_builds(launches: Sequence[Launch], target: Target, device: int, *, fork: bool = False) -> list[Future[Any]]:
    """Compile the launches that are new, side by side and in the background.

    Half of a build is Python, which threads cannot share out. `fork` allows processes, but only for the first builds:
    later, a child could inherit a lock that one of the compiling threads holds.
    """
    names = [identity(launch, target) for launch in launches]
    pool = _compilers()
    children: dict[str, Future[Any]] = {}
    if fork and not _builds:
        missing = {
            name: launch for name, launch in zip(names, launches, strict=True) if not _marker(name).has_file("built")
        }
        count = min(len(missing), _cores())
        shares = [dict(list(missing.items())[index::count]) for index in range(count)]
        for share, child in [(share, _build_in_child(share, target)) for share in shares]:
            children |= dict.fromkeys(share, pool.submit(os.waitpid, child, 0))
    for name, launch in zip(names, launches, strict=True):
        known = _builds.get((device, name))
        if known is None or known.cancelled() or (known.done() and known.exception()):
            _builds[device, name] = pool.submit(_build_with_launcher, launch, target, children.get(name))
    return [_builds[device, name] for name in names]


def load(launches: Sequence[Launch], target: Target, device: int) -> list[Any]:
    """The launches' binaries, loaded on the current device."""
    binaries = [build.result() for build in begin_builds(launches, target, device)]
    for binary in binaries:
        _load_on_current_device(binary)
    return binaries


def starter(binary: Any) -> Callable[[Grid, int, tuple[Any, ...]], Start]:
    """A function that binds a grid, a stream and arguments to a loaded binary. Pointers may be given as integers."""
    run, function, metadata = binary.run, binary.function, binary.packed_metadata
    hooks = (metadata, None, None, None)
    is_known = hasattr(run, "launch_pdl") and VERSION.startswith(("3.6.", "3.8.", "3.9."))
    if not is_known or run.global_scratch_size or run.profile_scratch_size or getattr(run, "gsan_enabled", False):
        return lambda grid, stream, arguments: partial(run, *grid, stream, function, *hooks, *arguments)
    # With no scratch to allocate, the Python layers around CUDA's launcher only add time.
    bind, first = _deferring(run.launch), (function, False, run.launch_pdl)
    if VERSION.startswith("3.6."):
        return lambda grid, stream, arguments: bind(*grid, stream, *first, None, None, *hooks, *arguments)
    types = (run.arg_annotations, run.kernel_signature)
    return lambda grid, stream, arguments: bind(*grid, stream, *first, *hooks, None, None, *types, arguments)


def _deferring(launch: Callable[..., None]) -> Callable[..., Start]:
    """As `launch`, which may first encode TMA descriptors, but it returns its call of the C launcher for later."""
    if not isinstance(launch, FunctionType):
        return partial(partial, launch)
    cells = dict(zip(launch.__code__.co_freevars, launch.__closure__ or (), strict=True))
    cells["launcher"] = CellType(partial(partial, cells["launcher"].cell_contents))
    return FunctionType(launch.__code__, launch.__globals__, closure=tuple(cells.values()))


def _set_and_retype(outer: Any, path: tuple[int, ...], value: Any) -> None:
    if len(path) > 1:
        _set_and_retype(outer[path[0]], path[1:], value)
        value = outer[path[0]]
    outer._setitem(path[0], value)


_tritons_setter = getattr(code_generator, "set_iterable_path", None)
_mending = threading.Lock()
_builds_under_way = 0


@contextmanager
def _nested_constants_mended() -> Iterator[None]:
    """Triton 3.6 sets a constant in a nested tuple and leaves the outer types stale, so after a loop it reads None."""

    def count(change: int) -> None:
        global _builds_under_way
        with _mending:
            _builds_under_way += change
            if _tritons_setter:
                code_generator.set_iterable_path = _set_and_retype if _builds_under_way else _tritons_setter

    count(1)
    try:
        yield
    finally:
        count(-1)


def _forget_threads() -> None:
    global _hashing, _mending
    _hashing, _mending = threading.Lock(), threading.Lock()
    _compilers.cache_clear()


os.register_at_fork(after_in_child=_forget_threads)
