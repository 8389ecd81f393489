"""Gluon's Hopper operations under one name each. Triton renamed these after 3.6."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewave.runtime.compat.compiler import triton_names

with triton_names():
    from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

    barrier = getattr(gl, "barrier", None) or gl.thread_barrier
    tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
    async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared

_RENAMED = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))


@gluon.constexpr_function
def swizzled(rank: int) -> gl.NVMMASharedLayout:
    """The layout that TMA writes and wgmma reads: 16-bit values in blocks of 64 columns, one block after another."""
    return gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=rank)


@gluon.jit
def reinterpret(
    memory: gl.shared_memory_descriptor, shape: gl.constexpr, layout: gl.constexpr
) -> gl.shared_memory_descriptor:
    if _RENAMED:
        return memory.reinterpret(memory.dtype, shape, layout)
    else:
        return memory._reinterpret(memory.dtype, shape, layout)


@gluon.jit
def view(memory: gl.shared_memory_descriptor, shape: gl.constexpr, RANK: gl.constexpr) -> gl.shared_memory_descriptor:
    """The same swizzled bytes in another shape, whose last RANK axes are one buffer."""
    return reinterpret(memory, shape, swizzled(RANK))
