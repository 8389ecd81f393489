"""What the audit knows of one kernel on one target."""

from dataclasses import dataclass, replace

UNKNOWN_TARGET = "unknown"


@dataclass(frozen=True)
class Loop:
    """The instructions of one wave in one pass of a hot loop, and an estimate of the speed that they allow."""

    matrix: int
    arithmetic: int
    shared: int
    memory: int
    barriers: int
    scalar: int
    conflicts: int | None  # the clocks that bank conflicts add, where they are counted
    rate: str  # "matrix" or "memory": the chip's rate, of which the bounds are multiples
    bound: float  # if matrix work, arithmetic and shared memory take turns
    bound_without_conflicts: float
    overlapped_bound: float


@dataclass(frozen=True)
class Kernel:
    """A figure that the source does not give is None."""

    name: str
    op: str | None
    target: str
    registers: int | None  # vector registers of a thread
    spills: int  # vector registers on AMD, bytes on NVIDIA
    scratch_bytes: int | None  # of a thread
    shared_bytes: int | None
    shared_limit: int | None = None
    occupancy: float | None = None  # waves for each SIMD; an NVIDIA SM has four
    matrix_instruction: str | None = None
    needs_matrix_instruction: bool = False
    scalar_registers: int | None = None
    scalar_spills: int | None = None
    accumulator_registers: int | None = None
    spill_load_bytes: int | None = None
    tile: str | None = None
    loops: tuple[Loop, ...] = ()
    location: str | None = None  # file:line:column
    error: str | None = None  # why it has no figures


_GROWING = (
    *("registers", "spills", "scratch_bytes", "shared_bytes"),
    *("scalar_registers", "scalar_spills", "accumulator_registers", "spill_load_bytes"),
)


def worst(a: Kernel, b: Kernel) -> Kernel:
    """One record for two builds or overloads of a kernel, with the worse of each figure."""
    figures = {}
    for name in (*_GROWING, "occupancy"):
        known = [value for value in (getattr(a, name), getattr(b, name)) if value is not None]
        figures[name] = (min if name == "occupancy" else max)(known) if known else None
    return replace(max(a, b, key=lambda kernel: kernel.spills), error=a.error or b.error, **figures)  # type: ignore[arg-type]
