"""Reads the resources of a compiled Triton kernel from its assembly or its cubin."""

import re
import subprocess
import tempfile
from typing import Any

import triton

from tilewave.errors import UnsupportedError
from tilewave.runtime.launch import ceil_div
from tilewave.target import KIB, Target

_AMD_MATRIX = re.compile(r"^\s+(v_(?:wmma|mfma)_\w+)", re.MULTILINE)
_NVIDIA_MATRIX = re.compile(r"\b((?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)[\w.:]*)")


def figures(binary: Any, target: Target) -> dict[str, Any]:
    """The fields of a `record.Kernel` that come from the binary."""
    found = _amd(binary, target) if target.is_amd else _nvidia(binary, target)
    return found | {"shared_bytes": binary.metadata.shared, "shared_limit": target.shared_bytes}


def _number(label: str, text: str) -> int:
    if not (found := re.search(rf"{label}:\s*(\d+)", text)):
        raise UnsupportedError(f"Triton {triton.__version__} does not report {label} where the audit looks for it")
    return int(found[1])


def _amd(binary: Any, target: Target) -> dict[str, Any]:
    code = binary.asm["amdgcn"]
    lds = target.shared_bytes * (1 if target.wave_size == 64 else 2)  # of four SIMDs: a CU, or on RDNA a pair of them
    waves = binary.metadata.num_warps
    groups = min(lds // max(binary.metadata.shared, 1), 4 * _number("; Occupancy", code) // waves)
    matrix = _AMD_MATRIX.search(code)
    return {
        "registers": _number(r"\.vgpr_count", code),
        "spills": _number(r"\.vgpr_spill_count", code),
        "scratch_bytes": _number(r"\.private_segment_fixed_size", code),
        "scalar_registers": _number(r"\.sgpr_count", code),
        "scalar_spills": _number(r"\.sgpr_spill_count", code),
        "occupancy": groups * waves / 4,
        "matrix_instruction": matrix and matrix[1],
    }


def _nvidia(binary: Any, target: Target) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack, warps = _number("REG", usage), _number("STACK", usage), binary.metadata.num_warps
    programs = min(
        64 * KIB // (ceil_div(registers, 8) * 8 * 32 * warps),
        (target.shared_bytes + KIB) // (binary.metadata.shared + KIB),  # the driver keeps 1 KiB of each program's
        (48 if target.family == "geforce" else 64) // warps,
    )
    matrix = _NVIDIA_MATRIX.search(binary.asm["ptx"])
    return {
        "registers": registers,
        "spills": stack,  # a Triton kernel has no other use for its stack
        "scratch_bytes": stack,
        "occupancy": programs * warps / 4,
        "matrix_instruction": matrix and matrix[1].replace(".sync.aligned", ""),
    }
