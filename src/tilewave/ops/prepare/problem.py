"""A `prepare` call, checked."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tilewave.runtime.dispatch import TensorSpecs
from tilewave.runtime.tensor_spec import TensorSpec


class Settings(NamedTuple):
    width: int
    page_size: int


class Prepared(NamedTuple):
    """The results, or their specs."""

    tokens: Any  # [T]
    positions: Any  # [T]
    rope_positions: Any  # [T]
    slots: Any  # [T]
    seq_lens: Any  # [B]
    block_table: Any  # [B, width]


@dataclass(frozen=True)
class Preparation:
    inputs: dict[str, TensorSpec]
    page_size: int
    results: Prepared


def check(buffers: TensorSpecs, settings: Settings) -> Preparation:
    (rows,), (sequences,), (tokens,) = (buffers[name].shape for name in ("computed", "rows", "known_tokens"))
    shapes: dict[str, tuple[int | str, ...]] = {
        "computed": (rows,),
        "next_tokens": (rows, "1 + drafts"),
        "rows": (sequences,),
        "starts": (sequences,),
        "cu_seqlens": (sequences + 1,),
        "known_tokens": (tokens,),
        "pages": ("pages",),
        "cu_pages": (sequences + 1,),
        "first_pages": (sequences,),
        "shifts": (sequences,),
    }
    inputs = {name: buffers[name].expect([torch.int32], *shape) for name, shape in shapes.items()}
    sizes = Prepared([tokens], [tokens], [tokens], [tokens], [sequences], [sequences, settings.width])
    results = (TensorSpec.new(name, shape, torch.int32) for name, shape in sizes._asdict().items())
    return Preparation(inputs, settings.page_size, Prepared(*results))
