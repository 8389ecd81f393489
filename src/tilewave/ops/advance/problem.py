"""An `advance` call, checked."""

from dataclasses import dataclass

import torch

from tilewave.runtime.dispatch import TensorSpecs
from tilewave.runtime.tensor_spec import TensorSpec


@dataclass(frozen=True)
class Advance:
    tensors: dict[str, TensorSpec]

    @property
    def results(self) -> list[TensorSpec]:
        return [self.tensors["counts"]]


def check(buffers: TensorSpecs, settings: None) -> Advance:
    (rows,), (sequences,) = buffers["computed"].shape, buffers["rows"].shape
    shapes: dict[str, tuple[int | str, ...]] = {
        "computed": (rows,),
        "next_tokens": (rows, "1 + drafts"),
        "rows": (sequences,),
        "starts": (sequences,),
        "cu_seqlens": (sequences + 1,),
        "sampled": ("tokens",),
        "cu_sampled": (sequences + 1,),
        "counts": (sequences,),
    }
    return Advance({name: buffers[name].expect([torch.int32], *shape) for name, shape in shapes.items()})
