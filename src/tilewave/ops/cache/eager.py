"""The `torch` back end of the cache writers."""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from tilewave.formats.qtensor import Stored, encoded, planes_of
from tilewave.ops.cache.problem import Store, Write
from tilewave.ops.rope.eager import angles, rotate
from tilewave.runtime.tensor_spec import FP8, QTensorSpec, Tensors


def run(problem: Write, tensors: Tensors) -> None:
    k, slots = tensors["k"], tensors["slots"]
    if problem.rotation:
        cos_sin = angles(problem.rotation, tensors)
        q, normed = (_normed(tensors[name], tensors.get(f"{name}_norm"), problem.epsilon) for name in ("q", "k"))
        rotate(q, tensors["out"][..., problem.latent_size :], problem.rotation, cos_sin)
        if problem.q_latent:
            tensors["out"][..., : problem.latent_size] = tensors["q_latent"]
        k = torch.empty_like(k, dtype=k.dtype if isinstance(problem.k.cache, QTensorSpec) else torch.float32)
        rotate(normed, k, problem.rotation, cos_sin)
    if not len(slots) or not problem.slot_count:
        return

    # Dropping the skipped tokens would wait for the device, so each repeats the write of a token that is kept.
    # If none is, slot 0 gets its own contents back.
    kept, token = (slots >= 0) & (slots < problem.slot_count), None
    if not (slots.is_cpu and kept.all()):
        token = torch.where(kept, torch.arange(len(slots), device=slots.device), kept.int().argmax())
        slots = torch.where(kept.any(), slots[token], 0)
    place = slots // problem.page_size, slots % problem.page_size
    v = _normed(tensors["v"], tensors.get("v_norm"), problem.epsilon) if problem.v else None
    for store, source in ((problem.k, k), (problem.v, v)):
        if store is not None and source is not None:
            planes = planes_of(tensors[store.cache.name])
            for name, values in planes_of(_stored(store, source, tensors)).items():
                cache = planes[name]
                if cache.dtype == FP8:  # which few of PyTorch's ops take
                    cache, values = cache.view(torch.uint8), values.view(torch.uint8)
                cache[place] = values if token is None else torch.where(kept.any(), values[token], cache[0, 0])


def _normed(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    return x if weight is None else rms_norm(x.float(), weight.shape, weight.float(), epsilon)


def _stored(store: Store, source: Tensor, tensors: Tensors) -> Stored:
    if store.scale_tensor:
        source = source.float() / tensors[store.scale_tensor.name].float().reshape(-1, 1)
    elif store.scale != 1:
        source = source.float() / source.new_full((), store.scale, dtype=torch.float32)
    if isinstance(store.cache, QTensorSpec):
        return encoded(source, store.cache.format)
    return (source.clamp(-448, 448) if store.cache.dtype == FP8 else source).to(store.cache.dtype)
