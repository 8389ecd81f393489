"""WMMA and MFMA: D = A B + C, with the matrices spread over a wave's lanes.

Lane l holds a run of row l % size of A and of column l % size of B, and some of column l % size of C and D.
"""

import re

import numpy as np
from numpy import float32, ndarray, uint32

from tilewave.tools.emulator.errors import KernelFault
from tilewave.tools.emulator.syntax import Instruction, Operand
from tilewave.tools.emulator.waves import Action, Waves, action

_SIGNED = {"neg_lo": (1, 1, 0)}  # of integers, where it marks A and B as signed


def decode(instruction: Instruction) -> Action | None:
    found = re.fullmatch(r"v_(?:wmma|mfma)_[fi]32_(16|32)x\1x(\d+)_(f16|bf16|f32|iu8)", instruction.name)
    if not found or instruction.modifiers != (_SIGNED if found[3] == "iu8" else {}):
        return None
    return action(_multiply, int(found[1]), int(found[2]), found[3], *instruction.operands)


def _lines(waves: Waves, operand: Operand, size: int, depth: int, kind: str) -> ndarray:
    """[wave, row of A or column of B, depth]"""
    words = waves.read_words(operand)
    if kind == "bf16":
        values = (words.view(np.uint16).astype(uint32) << 16).view(float32)
    elif kind == "iu8":
        values = words.view(np.int8).astype(np.int32)
    else:
        values = words.view(np.float16 if kind == "f16" else float32).astype(float32)
    if values.shape[2] < depth:
        return values.reshape(len(values), -1, size, values.shape[2]).swapaxes(1, 2).reshape(-1, size, depth)
    if (words[:, :size] != words[:, size:]).any():  # RDNA3 wants every line whole in each half of the wave
        raise KernelFault("the halves of a wave give WMMA different operands")
    return values[:, :size]


def _multiply(size: int, depth: int, kind: str, out: Operand, a: Operand, b: Operand, c: Operand, waves: Waves) -> None:
    if not waves.all_active:
        raise KernelFault("a matrix instruction with inactive lanes")
    product = _lines(waves, a, size, depth, kind) @ _lines(waves, b, size, depth, kind).swapaxes(1, 2)
    # The groups of lanes take the rows in turn, this many at a time.
    run = {"rdna3": 1, "rdna3.5": 1, "rdna4": 8}.get(waves.state.target.family, 4)
    by_lane = product.reshape(len(product), -1, waves.size // size, run, size).transpose(0, 2, 4, 1, 3)
    addend = (
        waves.read(c, product.dtype)[:, :, None] if c.kind == "constant" else waves.read_words(c).view(product.dtype)
    )
    waves.write_words(out, by_lane.reshape(*waves.shape, out.count) + addend)
