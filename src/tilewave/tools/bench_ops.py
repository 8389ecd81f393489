"""Checks and then times a case, for tilewave and each peer, against the device's measured ceilings."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tilewave.ops.attention.cases import AttentionCase
from tilewave.ops.case import Trial
from tilewave.ops.experts.cases import ExpertCase
from tilewave.ops.linear.cases import LinearCase
from tilewave.runtime.dispatch import explain
from tilewave.runtime.memory import available
from tilewave.tools import peers
from tilewave.tools.suites import Timed
from tilewave.tools.timing import microseconds


@dataclass(frozen=True)
class Ceilings:
    tflops: float  # a large matmul
    read_tbps: float
    copy_tbps: float  # bytes read plus bytes written


@dataclass(frozen=True)
class Result:
    case: str
    implementation: str
    us: float | None = None
    tflops: float | None = None
    tbps: float | None = None
    share_of_ceiling: float | None = None  # the least time that the ceilings allow, over this time
    failure: str | None = None  # why it was not timed


def ceilings(device: torch.device) -> Ceilings:
    side, dtype, size = (8192, torch.bfloat16, 2**30) if device.type == "cuda" else (1024, torch.float32, 2**27)
    matrix, data = torch.randn(side, side, dtype=dtype, device=device), torch.randn(size // 4, device=device)
    copy = torch.empty_like(data)  # filled by a kernel: a captured `copy_` is slower than the memory
    return Ceilings(
        tflops=2 * side**3 / microseconds(lambda: matrix @ matrix.T, device) / 1e6,
        read_tbps=size / microseconds(data.sum, device) / 1e6,
        copy_tbps=2 * size / microseconds(lambda: torch.neg(data, out=copy), device) / 1e6,
    )


def measure(name: str, case: Timed, device: torch.device, backend: str | None, limits: Ceilings) -> Iterator[Result]:
    if (free := available(device)) is not None and case.bytes_moved > 0.7 * free:
        yield Result(name, "all", failure=f"its {case.bytes_moved / 2**30:.1f} GiB do not fit in memory")
        return
    trial = case.build(device)
    chosen = explain(trial.function, *trial.args, **trial.kwargs, backend=backend).backend
    setups: dict[str, Callable[[], Any]] = {f"tilewave {chosen}": lambda: partial(trial.run, backend)}
    if isinstance(case, AttentionCase):
        setups |= peers.available(case, trial, device)
    if isinstance(case, LinearCase):
        setups |= peers.unquantized(trial, device)
    bandwidth = limits.read_tbps if isinstance(case, AttentionCase | ExpertCase | LinearCase) else limits.copy_tbps
    for implementation, setup in setups.items():
        us = _time_if_right(setup, trial, device)
        if isinstance(us, str):
            yield Result(name, implementation, failure=us)
        else:
            tflops, tbps = case.operations / us / 1e6, case.bytes_moved / us / 1e6
            yield Result(name, implementation, us, tflops, tbps, max(tflops / limits.tflops, tbps / bandwidth))


def _time_if_right(setup: Callable[[], Any], trial: Trial, device: torch.device) -> float | str:
    try:
        with warnings.catch_warnings(action="ignore"):  # PyTorch lists each kernel that it did not take
            call = setup()
            error = trial.error(call())
        return microseconds(call, device) if error <= trial.limit else f"wrong result: NMSE {error:.2g}"
    except Exception as error:  # a peer may refuse a case in any way
        return (str(error).strip() or type(error).__name__).splitlines()[0][:80]
