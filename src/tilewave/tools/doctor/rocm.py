"""Finds ROCm, and says how to build llama.cpp with it."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewave import target as targets
from tilewave.tools.doctor.system import number, text

_HEADER = "include/rocwmma/rocwmma.hpp"
_OLD_OPTION = "GGML_HIP_ROCWMMA_FATTN"


@dataclass(frozen=True)
class Rocm:
    path: str
    version: str | None
    rocwmma_header: str | None
    llama_cpp_build: str
    notes: list[str]


def find(
    root: Path,
    environment: Mapping[str, str],
    python_path: Sequence[str],
    chips: Sequence[str],
    llama_cpp: Path = Path(),
) -> Rocm | None:
    """The install that a build would use: the one named, the default, the newest, a wheel's, or the distribution's."""
    named = [environment[name] for name in ("ROCM_PATH", "ROCM_HOME", "HIP_PATH") if environment.get(name)]
    numbered = sorted([*root.glob("opt/rocm-*"), *root.glob("opt/rocm/core-*")], key=lambda path: _numbers(path.name))
    wheels = [f"{folder}/_rocm_sdk_{part}" for part in ("devel", "core") for folder in python_path if folder]
    is_older = _OLD_OPTION in text(llama_cpp / "ggml/CMakeLists.txt")
    for home in (*named, "/opt/rocm", *(f"/{path.relative_to(root)}" for path in reversed(numbered)), *wheels, "/usr"):
        folder = root / home.lstrip("/")
        if (version := _version(folder)) or (folder / "bin/hipcc").exists():
            header = f"{home}/{_HEADER}" if (folder / _HEADER).is_file() else None
            return Rocm(home, version, header, *_advice(home, version, header, chips, is_older))
    return None


def _numbers(words: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d{1,9}", words)]


def _version(folder: Path) -> str | None:
    if found := re.match(r"\d+\.\d+(\.\d+)?", text(folder / ".info/version")):
        return found[0]
    header = text(folder / "include/hip/hip_version.h")
    major, minor = number("HIP_VERSION_MAJOR", header), number("HIP_VERSION_MINOR", header)
    return f"{major}.{minor}" if major else None


def _advice(
    home: str, version: str | None, header: str | None, chips: Sequence[str], is_older: bool
) -> tuple[str, list[str]]:
    chips = list(dict.fromkeys(chips))
    flags, notes = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_HIP=ON", f"-DGPU_TARGETS={';'.join(chips) or 'gfxNNNN'}"], []
    if not chips:
        notes.append("No AMD GPU is here: put the target's architecture in place of gfxNNNN.")
    if is_older:
        _add_older_advice(flags, notes, home, version, header, chips)
    # hipconfig takes the platform for NVIDIA whenever nvcc is on the PATH.
    return f"HIP_PLATFORM=amd ROCM_PATH={shlex.quote(home)} cmake -S . -B build {shlex.join(flags)}", notes


def _add_older_advice(
    flags: list[str], notes: list[str], home: str, version: str | None, header: str | None, chips: Sequence[str]
) -> None:
    """For a checkout that has rocWMMA's option. These flags would break the build of a newer one."""
    if chips and not any(map(targets.lookup, chips)):
        notes.append(f"{', '.join(chips)} has no tensor cores, so rocWMMA stays off.")
    elif not header:
        notes.append(
            f"{home}/{_HEADER} is missing. For fast attention, install rocWMMA (the package rocwmma-dev or "
            f"rocwmma-devel) and add -D{_OLD_OPTION}=ON."
        )
    else:
        flags.append(f"-D{_OLD_OPTION}=ON")
        notes.append("CMake may print 'rocwmma/rocwmma.hpp - not found'. The header is there, and gets used.")
    if _numbers(version or "")[:2] >= [6, 5]:
        flags.append("-DCMAKE_HIP_FLAGS=-DHIP_DISABLE_WARP_SYNC_BUILTINS")
        notes.append("From ROCm 6.5 the warp-sync builtins are on by default, and clash with this checkout's own.")
