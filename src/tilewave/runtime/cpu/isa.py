"""The instruction sets that the CPU kernels are compiled for, and which of them this machine has."""

import ctypes
import os
import platform
from dataclasses import dataclass, replace
from functools import cache

import torch

from tilewave.errors import InvalidValueError

CHOICE = "TILEWAVE_CPU_ISA"  # the variable that names a lesser set than the processor's best

_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20
_X86_FEATURES = {
    "avx512-vnni": ("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"),
    "avx2": ("avx2", "fma", "f16c", "bmi2"),
}


@dataclass(frozen=True)
class Isa:
    name: str
    lanes: int  # of 32 bits in a register
    registers: int
    triple: str
    processor: str  # LLVM's name for the one to schedule for
    features: str = ""


ISAS = {
    isa.name: isa
    for isa in (
        Isa("avx512-vnni", 16, 32, "x86_64-unknown-linux-gnu", "cascadelake"),
        Isa("avx2", 8, 16, "x86_64-unknown-linux-gnu", "x86-64-v3"),
        Isa("neon", 4, 32, "aarch64-unknown-linux-gnu", "generic", "+neon,+dotprod"),
    )
}


def host() -> Isa | str:
    """The set to compile for, or the reason why the kernels cannot run here."""
    return _host(os.environ.get(CHOICE, ""))


@cache
def openmp() -> ctypes.CDLL:
    """A handle that finds the OpenMP runtime which PyTorch has loaded."""
    return ctypes.CDLL(torch._C.__file__)


@cache
def _host(asked: str) -> Isa | str:
    if asked and asked not in ISAS:
        raise InvalidValueError(f"{CHOICE} is {asked!r:.40}; it must be one of {', '.join(ISAS)}")
    if platform.system() != "Linux":
        return f"its kernels need Linux, and this is {platform.system()}"
    if not hasattr(openmp(), "GOMP_parallel"):
        return "this build of PyTorch has no OpenMP threads to share"
    try:
        from llvmlite import binding
    except (ImportError, OSError) as error:
        return f"llvmlite cannot be imported ({error})"
    present: list[Isa] = []
    if platform.machine() == "aarch64" and ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP:
        present = [ISAS["neon"]]
    elif platform.machine() == "x86_64":
        features = binding.get_host_cpu_features()
        present = [ISAS[name] for name, needed in _X86_FEATURES.items() if all(map(features.get, needed))]
        if present:
            present[0] = replace(present[0], processor=binding.get_host_cpu_name(), features=features.flatten())
    chosen = [isa for isa in present if asked in ("", isa.name)]
    return chosen[0] if chosen else f"this processor lacks {asked or 'AVX2, or NEON with the dot product'}"
