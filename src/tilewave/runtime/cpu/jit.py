"""Turns traced functions into machine code in this process, and keeps that code on disk."""

import ctypes
import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
from llvmlite import binding as llvm
from platformdirs import user_cache_dir

from tilewave.runtime.cpu import ir
from tilewave.runtime.cpu.isa import Isa, openmp

_PACKAGE = Path(__file__).parents[2]
_SOURCES = ("formats/*.py", "runtime/cpu/*.py", "kernels/cpu/*.py", "ops/*/cpu.py", "ops/*/problem.py")
_DIGEST_BYTES = 32  # at the start of a file, of the rest

_loaded: dict[str, int] = {}
_loading = threading.Lock()
os.register_at_fork(before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release)


class Source(NamedTuple):
    """A function to compile."""

    key: str  # which tells it from every other
    kinds: Sequence[str]  # of its parameters
    body: Callable[..., None]


def address(source: Source, isa: Isa) -> int:
    """Of the function's code, which stays loaded until the process ends."""
    symbol = f"tilewave_{sha256(f'{_version()} {isa} {source.key}'.encode()).hexdigest()[:32]}"
    with _loading:
        if symbol not in _loaded:
            path = cache_folder() / f"{symbol}.o"
            code = _read(path) or _write(path, _machine(isa).emit_object(_optimized(symbol, source, isa)))
            engine = _engine(isa)
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _loaded[symbol] = engine.get_function_address(symbol)
        return _loaded[symbol]


def assembly(source: Source, isa: Isa) -> str:
    """For any instruction set, whatever this machine has."""
    with _loading:
        return _machine(isa).emit_assembly(_optimized("kernel", source, isa))


def cache_folder() -> Path:
    return Path(user_cache_dir("tilewave")) / "cpu"


def _optimized(symbol: str, source: Source, isa: Isa) -> Any:
    module = llvm.parse_assembly(ir.trace(symbol, isa, source.kinds, source.body))
    module.data_layout = str(_machine(isa).target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = False
    builder = llvm.create_pass_builder(_machine(isa), options)
    builder.getModulePassManager().run(module, builder)
    return module


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    code = stored[_DIGEST_BYTES:]
    return code if sha256(code).digest() == stored[:_DIGEST_BYTES] else None


def _write(path: Path, code: bytes) -> bytes:
    """Without a folder to write to, every process compiles for itself."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(sha256(code).digest() + code)
        Path(file.name).replace(path)
    return code


@cache
def _version() -> str:
    sources = (path.read_bytes() for pattern in _SOURCES for path in sorted(_PACKAGE.glob(pattern)))
    return f"{llvmlite.__version__} {llvm.llvm_version_info} {sha256(b''.join(sources)).hexdigest()}"


def _new_machine(isa: Isa) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(isa.triple).create_target_machine(isa.processor, isa.features, opt=2, jit=True)


_machine = cache(_new_machine)


@cache
def _engine(isa: Isa) -> Any:
    for name in ("GOMP_parallel", "omp_get_thread_num"):
        llvm.add_symbol(name, ctypes.cast(getattr(openmp(), name), ctypes.c_void_p).value)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(isa))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))  # at exit, a daemon thread may still be running its code
    return engine
