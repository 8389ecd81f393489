"""Launches a few cases through Triton's own launcher for a target, into a stand-in for the GPU's driver.

It prints the name of each kernel whose grid, block, stream and arguments arrived as its plan has them.
"""

import ctypes
import os
import re
import struct
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import torch
import triton
import triton.language as tl

import tilewave as tw
from tilewave import target as targets
from tilewave.formats.qtensor import planes_of
from tilewave.ops.attention.cases import AttentionCase
from tilewave.ops.experts.cases import ExpertCase
from tilewave.ops.linear.cases import LinearCase
from tilewave.runtime import backends, dispatch, replay
from tilewave.runtime.compat import compiler, pytorch
from tilewave.runtime.tensor_spec import TensorSpec

TARGET, STREAM, CPU = targets.named(sys.argv[1]), 0x5EED, torch.device("cpu")
CASES = [AttentionCase("paged", ((40, 300), (1, 900))), LinearCase("q4_K", 1), ExpertCase("q4_K", 70)]
FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))

launched = []  # by the launcher: (grid, threads, shared bytes, stream, the bytes of each argument)
sizes = []  # of the next launch's arguments


def put(address, kind, value):
    kind.from_address(address).value = value


def record(grid, threads, shared, stream, parameters):
    pointers = (ctypes.c_uint64 * len(sizes[0])).from_address(parameters)
    launched.append((tuple(grid), threads, shared, stream, list(map(ctypes.string_at, pointers, sizes.pop(0)))))


@FUNCTION
def driver(name, given):
    name, given = name.decode(), given[:12]
    if name == "hipGetProcAddress":
        function = getattr(library, ctypes.string_at(given[0]).decode())
        put(given[1], ctypes.c_void_p, ctypes.cast(function, ctypes.c_void_p).value)
    elif name.endswith("DriverGetVersion"):
        put(given[0], ctypes.c_int, 70_200_000 if TARGET.is_amd else 13_000)
    elif re.search("ModuleLoadData|ModuleGetFunction|CtxGetCurrent", name):
        put(given[0], ctypes.c_void_p, 1)
    elif re.search("(Func|Device)GetAttribute", name):
        put(given[0], ctypes.c_int, TARGET.shared_bytes)
    elif name == "cuTensorMapEncodeTiled":
        ctypes.memmove(given[0], struct.pack("<Q120x", given[3]), 128)
    elif name == "hipModuleLaunchKernel":
        counts = [own % 2**32 for own in given[1:8]]
        record(counts[:3], counts[3], counts[6], given[8], given[9])
    elif name in ("cuLaunchKernelEx", "hipDrvLaunchKernelEx"):
        *counts, stream = struct.unpack("@7IP", ctypes.string_at(given[0], 40))
        record(counts[:3], counts[3], counts[6], stream, given[2])
    return 0


def build_library(folder):
    """Each function that Triton names passes its arguments on to `driver`. They are all integers or pointers."""
    home = Path(triton.__file__).parent / "backends" / ("amd" if TARGET.is_amd else "nvidia")
    text = (home / "driver.c").read_text() + (home / "driver.py").read_text()
    names = {name + ending for name in re.findall(r"\b(?:hip|cu)[A-Z]\w+", text) for ending in ("", "_v2", "R0600")}
    parameters = [f"a{index}" for index in range(12)]
    code = "int (*driver)(const char *, long *);\n" + "".join(
        f"int {name}(long {', long '.join(parameters)}) {{ long all[] = {{{', '.join(parameters)}}}; "
        f'return driver("{name}", all); }}\n'
        for name in names
    )
    path = Path(folder, "libamdhip64.so" if TARGET.is_amd else "libcuda.so.1")
    command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-xc", "-"]
    subprocess.run(command, input=code, text=True, check=True)
    os.environ.update(TRITON_LIBHIP_PATH=str(path), TRITON_LIBCUDA_PATH=folder)
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)


def activate():
    """All that PyTorch would say of the GPU."""
    from triton.backends.compiler import GPUTarget

    active = triton.backends.backends["amd" if TARGET.is_amd else "nvidia"].driver()
    gpu = GPUTarget(*(("hip", TARGET.name) if TARGET.is_amd else ("cuda", TARGET.capability)), TARGET.wave_size)
    active.get_current_device, active.get_current_target = lambda: 0, lambda: gpu
    active.utils.get_device_properties = lambda _: {"max_shared_mem": TARGET.shared_bytes}
    triton.runtime.driver.set_active(active)
    torch.cuda.device = lambda _: nullcontext()
    pytorch.current_device, pytorch.current_stream = lambda: None, lambda _: STREAM


def leaves(argument):
    if isinstance(argument, tuple):
        for member in argument:
            yield from leaves(member)
    elif hasattr(argument, "block_shape"):  # a descriptor, whose stand-in begins with its address
        yield from (argument.base, *argument.shape, *argument.strides)
    elif argument is not None and not isinstance(argument, tl.constexpr):
        yield argument


def argument_sizes(binary):
    if TARGET.is_amd:
        return list(map(int, re.findall(r"\.size:\s+(\d+)\s+\.value_kind:\s+(?!\s|hidden)", binary.asm["amdgcn"])))
    declared = re.findall(r"\.param (?:\.align \d+ )?\.[a-z](\d+) .*_param_\d+(?:\[(\d+)\])?", binary.asm["ptx"])
    return [int(bits) // 8 * int(count or 1) for bits, count in declared]


def run(plan, tensors, start=None):
    launches, scratch = [launch for launch in plan.launches if launch.runs], []
    binaries = [compiler.build(launch, TARGET) for launch in launches]
    sizes[:], launched[:] = map(argument_sizes, binaries), []
    pytorch.empty_on_current_device = lambda shape, _, dtype: (
        scratch.append(torch.empty(shape, dtype=dtype)) or scratch[0]
    )
    (start or replay.prepare(plan, [], TARGET, CPU))(tensors)

    for launch, binary, (grid, threads, shared, stream, got) in zip(launches, binaries, launched, strict=True):
        assert grid == (*launch.grid, 1, 1)[:3]
        assert (threads, shared, stream) == (
            binary.metadata.num_warps * TARGET.wave_size,
            binary.metadata.shared,
            STREAM,
        )
        given = (
            own for own, formal in zip(launch.arguments, launch.kernel.params, strict=True) if not formal.is_constexpr
        )
        for want, raw in zip([*leaves(tuple(given)), 0, 0], got, strict=True):
            value = (
                struct.unpack("<f", raw)[0]
                if isinstance(want, float)
                else int.from_bytes(raw[:8], "little", signed=True)
            )
            if not isinstance(want, TensorSpec):
                assert value == (ctypes.c_float(want).value if isinstance(want, float) else want)
            elif (name := want.name.partition("."))[0] in tensors:
                assert value == planes_of(tensors[name[0]])[name[2]].data_ptr()
            elif want.numel:
                assert 0 <= value - scratch[0].data_ptr() <= len(scratch[0]) - want.ptr_range()
        print(launch.name)


def grow_a_cache():
    """The third length is launched from a template."""
    backends.kernel_target = lambda *_: TARGET
    for keys in (300, 301, 302):
        q, k, v, out = (torch.zeros(2, 8, tokens, 64).half().transpose(1, 2) for tokens in (90, keys, keys, 90))
        tensors = {"q": q, "k": k, "v": v, "out": out}
        run(tw.explain(tw.attention, **tensors).plan, tensors, lambda own: tw.attention(**own))


with tempfile.TemporaryDirectory() as folder:
    library = build_library(folder)
    ctypes.c_void_p.in_dll(library, "driver").value = ctypes.cast(driver, ctypes.c_void_p).value
    activate()
    grow_a_cache()
    with dispatch.standing_in(TARGET, run):
        for case in CASES:
            case.build(CPU).run()
