"""A `top_keys` call, checked."""

from dataclasses import dataclass
from typing import Any

import torch

from tilewave.errors import InvalidValueError
from tilewave.runtime.arguments import integer, within
from tilewave.runtime.dispatch import TensorSpecs
from tilewave.runtime.tensor_spec import FLOATS, INDICES, Tensors, TensorSpec

MAX_HEAD_SIZE = 256
MAX_COUNT = 2**16
MAX_BLOCK_SIZE = 256
MAX_TOKENS = 2**30  # in the index, and in a sequence


@dataclass(frozen=True)
class Selection:
    q: TensorSpec
    index: TensorSpec
    block_table: TensorSpec
    sequences: TensorSpec
    positions: TensorSpec
    weights: TensorSpec | None
    count: int
    block_size: int
    out: TensorSpec

    @property
    def results(self) -> list[TensorSpec]:
        return [self.out]

    @property
    def most_blocks(self) -> int:
        """Of a sequence."""
        return self.block_table.shape[1] * self.index.shape[1]


def check(buffers: TensorSpecs, settings: tuple[Any, Any]) -> Selection:
    count = integer("count", settings[0], least=1, most=MAX_COUNT)
    block_size = integer("block_size", settings[1], least=1, most=MAX_BLOCK_SIZE)
    q = buffers["q"].expect(FLOATS, "tokens", "heads", "head_size")
    tokens, heads, size = q.shape
    index = buffers["index"].expect([q.dtype], "pages", "blocks", size)
    table = buffers["block_table"].expect(INDICES, "sequences", "pages")
    most_tokens = max(index.shape[0], table.shape[1]) * index.shape[1] * block_size
    if not index.numel or not table.numel or size > MAX_HEAD_SIZE or most_tokens > MAX_TOKENS:
        raise InvalidValueError(
            f"index has shape {list(index.shape)} and block_table {list(table.shape)}; neither may be empty or cover "
            f"more than {MAX_TOKENS} tokens, and the head size may be up to {MAX_HEAD_SIZE}"
        )
    sequences, positions = (buffers[name].expect(INDICES, tokens) for name in ("sequences", "positions"))
    out = TensorSpec.new("out", (tokens, (count + 1) * block_size - 1), torch.int32)
    weights = buffers["weights"].expect(FLOATS, tokens, heads) if "weights" in buffers else None
    return Selection(q, index, table, sequences, positions, weights, count, block_size, out)


def check_values(problem: Selection, tensors: Tensors) -> None:
    within("sequences", tensors["sequences"], 0, problem.block_table.shape[0] - 1)
    within("positions", tensors["positions"], 0, problem.most_blocks * problem.block_size - 1)
