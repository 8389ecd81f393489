"""Counts the instructions of a kernel's hot loops, and estimates the speed that they allow.

The estimate knows nothing of latency or of NVIDIA's bank conflicts, and takes every branch within a loop as run.
"""

import os
import re
import subprocess
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from math import prod
from typing import Any

import triton

from tilewave.runtime.launch import LoopWork
from tilewave.target import Target
from tilewave.tools.audit.record import Loop
from tilewave.tools.emulator import banks, listing

_KINDS = {
    "matrix": r"v_wmma|v_mfma|[HIQ]G?MMA|UTC[HIQ]MMA",
    "shared": r"ds_|LDSM?\b|STSM?\b|SHFL",
    "memory": r"(global|buffer|scratch|flat)_(load|store)|LDG|STG|LDL|STL",
    "barriers": r"s_barrier(?!_signal)|BAR",
    "scalar": r"s_|buffer_gl|global_inv",
    "arithmetic": r"",
}
_ROUNDING_DOT_PRODUCTS = 16  # at most, in the loop that rounds x and adds up its codes
_QUARTER_RATE = re.compile(r"v_(mul_lo_u32|mul_hi_[iu]32|mad_(co_)?[iu]64)")
_SHARED_BYTES = 128  # that a processor moves in a clock

Body = list[tuple[str, int]]  # each instruction, with its depth within the loop


def hot_loops(binary: Any, target: Target, step: LoopWork) -> list[Loop]:
    bodies = _amd_loops(binary.asm["amdgcn"]) if target.is_amd else _nvidia_loops(binary.asm["cubin"])
    waves, has_known_banks = binary.metadata.num_warps, target.name.startswith(("gfx11", "gfx12", "gfx94"))
    conflicts = banks.conflicts(binary.asm["amdgcn"], target, waves) if has_known_banks else None
    return [_estimate(body, waves, target, step, conflicts) for body in bodies if _multiplies(body)]


def _multiplies(body: Body) -> bool:
    dot_products = sum(bool(re.match(r"v_dot4|IDP", text)) for text, _ in body)
    return dot_products > _ROUNDING_DOT_PRODUCTS or any(re.match(_KINDS["matrix"], text) for text, _ in body)


def _amd_loops(assembly: str) -> Iterator[Body]:
    bodies: dict[str, Body] = defaultdict(list)
    for block in listing.blocks(assembly):
        if block.loops:
            bodies[block.loops[0]] += [(text, len(block.loops) - 1) for text in block.instructions]
    yield from bodies.values()


def _nvidia_loops(cubin: bytes) -> Iterator[Body]:
    """A loop is what lies between a branch and the earlier place that it goes to."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [os.fspath(triton.knobs.nvidia.nvdisasm.path), "--print-code", file.name]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    code, labels, ends = list[str](), dict[str, int](), dict[int, int]()
    for line in lines:
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(code)
        elif found := re.match(r"\s+/\*\w+\*/\s+(?:@\S+ )?(.*);", line):
            code.append(found[1])
            if (branch := re.match(r"BRA.*`\((.*)\)", found[1])) and branch[1] in labels:
                ends[labels[branch[1]]] = len(code)
    spans = [range(*span) for span in sorted(ends.items())]
    for span in spans:
        if not any(span.start in outer for outer in spans if outer != span):
            yield [(code[index], sum(index in loop_span for loop_span in spans) - 1) for index in span]


def _estimate(body: Body, waves: int, target: Target, step: LoopWork, conflicts: dict[str, float] | None) -> Loop:
    lost = 0.0
    counts, operations, issues, moved = Counter[str](), 0.0, 0, 0
    for text, depth in body:
        times = step.inner_trips if depth else 1
        kind = next(kind for kind, pattern in _KINDS.items() if re.match(pattern, text))
        counts[kind] += times
        if kind == "matrix":
            operations += times * _operations(text) / _speed_up(text, target)
        elif kind == "shared":
            moved += times * _lane_bytes(text) * target.wave_size
            lost += times * (conflicts or {}).get(text, 0)
        elif kind == "arithmetic":
            issues += times * (4 if _QUARTER_RATE.match(text) else 1)
    rates = target.rates
    matrix = (operations * waves or step.operations) / rates.matrix
    arithmetic, shared = issues * waves * target.wave_size / rates.lanes, (moved / _SHARED_BYTES + lost) * waves
    # WMMA runs on the vector units. Other chips have a unit apart.
    overlapped = (
        max(matrix + arithmetic, shared) if target.family.startswith("rdna") else max(matrix, arithmetic, shared)
    )
    ideal = step.bytes / rates.bytes if step.bytes else step.operations / rates.matrix
    return Loop(
        **{kind: counts[kind] for kind in _KINDS},
        conflicts=None if conflicts is None else round(lost),
        rate="memory" if step.bytes else "matrix",
        bound=round(ideal / (matrix + arithmetic + shared), 3),
        bound_without_conflicts=round(ideal / (matrix + arithmetic + shared - lost * waves), 3),
        overlapped_bound=round(ideal / overlapped, 3),
    )


def _operations(text: str) -> int:
    """Those of one wave. Four share an HGMMA, and a UTCHMMA does not say."""
    if found := re.search(r"(\d+)x(\d+)x(\d+)|[HIQ]MMA\.(16)(8)(\d+)", text.split()[0]):
        return 2 * prod(int(size) for size in found.groups() if size) // (4 if text[1:].startswith("GMMA") else 1)
    return 0


def _speed_up(text: str, target: Target) -> float:
    """Of an 8-bit matrix instruction. FP8 has twice the 16-bit rate."""
    if re.match(r"IG?MMA|\S*_iu?8", text):
        return target.rates.integer / target.rates.matrix
    return 2 if re.match("QG?MMA", text) else 1


def _lane_bytes(text: str) -> int:
    """Less than a word takes as long as a word."""
    name = text.split()[0]
    if matrices := re.match(r"(?:LD|ST)SM.*\.([24])$", name):
        return 4 * int(matrices[1])
    bits = re.search(r"[b.](64|96|128)\b", name)
    return (int(bits[1]) // 8 if bits else 4) * (2 if re.search(r"2addr|(read|write)2", name) else 1)
