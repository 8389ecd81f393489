"""Device functions that let a kernel begin before the previous one ends: programmatic dependent launch (PDL)."""

import triton
import triton.language as tl

from tilewave.kernels.numbers import INTERPRETED


@triton.jit
def pdl_pass(USE_PDL: tl.constexpr) -> None:
    """As `pdl_wait` for a short kernel, but the next one gets ready at once, and may fetch its weights meanwhile."""
    if USE_PDL and not INTERPRETED:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r,~{memory}", [], tl.int32, False, 1)


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """NVIDIA only: ask for these addresses to be brought into L2."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers.to(tl.int64)], tl.int32, False, 1)


@triton.jit
def prefetch_gains(gains: tl.tensor, SIZE: tl.constexpr, USE_PDL: tl.constexpr) -> None:
    """Before the wait, since a norm's weight has left the cache. If every program asked, they would block its slice."""
    if USE_PDL and not INTERPRETED:  # noqa: SIM102 (this test is made when compiling)
        if tl.program_id(0) == 0:
            prefetch(gains + tl.minimum(tl.arange(0, triton.next_power_of_2(SIZE // 32 + 1)) * 32, SIZE - 1))


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr, wait: tl.tensor = True) -> None:
    """Where launches overlap: wait for the previous kernel's results, then let the next kernel get ready."""
    if USE_PDL and not INTERPRETED:
        if wait:
            tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r,~{memory}", [], tl.int32, False, 1)
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)
