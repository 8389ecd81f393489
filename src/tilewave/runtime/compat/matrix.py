"""The matrix instructions that a warp issues for itself, in Gluon: NVIDIA's `mma`, and RDNA4's WMMA."""

from dataclasses import fields

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewave.runtime.compat.compiler import triton_names
from tilewave.runtime.compat.language import is_amd

with triton_names():
    from triton.experimental.gluon.language.amd import AMDWMMALayout
    from triton.experimental.gluon.language.amd.rdna4 import wmma
    from triton.experimental.gluon.language.nvidia.ampere import mma_v2

_TAKES_BASES = gl.constexpr(any(field.name == "warp_bases" for field in fields(AMDWMMALayout)))  # after Triton 3.6


@gluon.constexpr_function
def sums_layout(down: int, across: int, on_amd: bool) -> gl.constexpr:
    """For that grid of warps."""
    if not on_amd:
        return gl.NVMMADistributedLayout([2, 0], [down, across], [16, 8])
    bases = [[0, 1 << bit] for bit in range(across.bit_length() - 1)]
    bases += [[1 << bit, 0] for bit in range(down.bit_length() - 1)]
    return AMDWMMALayout(2, False, bases if _TAKES_BASES else [down, across])


@gluon.jit
def multiply_add(a: gl.tensor, b: gl.tensor, sums: gl.tensor) -> gl.tensor:
    if is_amd():
        return wmma(a, b, sums)
    else:
        return mma_v2(a, b, sums)
