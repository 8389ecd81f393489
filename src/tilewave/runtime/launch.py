"""Kernel launches as plain data. A call runs them, `explain` prints them, and the audit compiles them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from tilewave.runtime.tensor_spec import TensorSpec
from tilewave.target import Target


class LoopWork(NamedTuple):
    """The useful work of one pass of a program's hot loop, by which the audit judges its instructions."""

    operations: int = 0
    bytes: float = 0  # only if reading them should bound it
    inner_trips: int = 1  # of a loop within it


@dataclass(frozen=True)
class Launch:
    """One kernel with its grid and arguments, in which TensorSpecs stand for tensors.

    A launch with an empty grid is compiled and not run. A plan lists the kernels that other lengths would need that
    way, so that nothing compiles after the first call.
    """

    name: str
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: Mapping[str, Any]
    detail: str = ""  # the tile, in words
    multiplies: bool = False  # whether its code must hold matrix instructions
    step: LoopWork | None = None

    @property
    def runs(self) -> bool:
        return prod(self.grid) > 0


@dataclass(frozen=True)
class HostCall:
    """A function of PyTorch's between two launches, such as the vendor's matmul."""

    after: int  # this many of the plan's launches
    function: Callable[..., object]
    arguments: tuple[Any, ...]  # in which TensorSpecs stand for tensors


@dataclass(frozen=True)
class Plan:
    launches: list[Launch]
    scratch: list[TensorSpec] = field(default_factory=list)
    kept: list[TensorSpec] = field(default_factory=list)  # scratch that is returned, for later calls to read
    host_calls: list[HostCall] = field(default_factory=list)


def options(target: Target, warps: int, stages: int = 1, resident: int | None = None) -> dict[str, Any]:
    """Compiler options for a kernel that begins with `pdl_wait`.

    `resident` is how many programs share an SM's registers. Left to itself, ptxas will spill a few to fit one more.
    """
    chosen = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
    if target.has_pdl:
        chosen["launch_pdl"] = True
    if resident and not target.is_amd:
        chosen["maxnreg"] = min(255, 2048 // (warps * resident) // 8 * 8)
    return chosen


def map_arguments(change: Callable[[Any], Any], argument: Any) -> Any:
    """Apply `change` to each leaf of a kernel argument, keeping its (named) tuples."""
    if not isinstance(argument, tuple):
        return change(argument)
    members = [map_arguments(change, member) for member in argument]
    return type(argument)(*members) if hasattr(argument, "_fields") else tuple(members)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()
