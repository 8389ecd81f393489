"""`register_transformers`, and the attention function that it registers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface

from tilewave.adapters.masks import Described, make_mask
from tilewave.errors import UnsupportedError
from tilewave.ops.attention import attention, varlen_attention


def register_transformers() -> None:
    """Make `attn_implementation="tilewave"` available to every transformers model."""
    register(None)


def register(backend: str | None) -> str:
    """Returns the name of the implementation."""
    name = f"tilewave_{backend}" if backend else "tilewave"
    AttentionInterface.register(name, partial(attend, backend=backend) if backend else attend)
    AttentionMaskInterface.register(name, make_mask)
    return name


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    backend: str | None = None,
    **given: Any,
) -> tuple[Tensor, None]:
    """[B, H, S, D] in, and [B, S, H, Dv] out."""
    _refuse_the_unsupported(module, query, dropout, given)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if not q.dtype == k.dtype == v.dtype:  # autocast leaves a rotated q and k in float32
        q, k = q.to(v.dtype), k.to(v.dtype)
    if len(q) != len(k):  # learned queries, shared by the batch
        q = q.expand(len(k), -1, -1, -1)
    size, value_size = q.shape[3], v.shape[3]
    if size % 8 or value_size % 8:
        q, k, v = (pad(tensor, (0, -tensor.shape[3] % 8)) for tensor in (q, k, v))

    options = _visibility(module, attention_mask, q, k, given)
    options["scale"] = size**-0.5 if scaling is None else scaling
    options["softcap"] = given.get("softcap") or 0.0
    options["sinks"] = given.get("s_aux")
    if (offsets := options.pop("cu_seqlens", None)) is None:
        out = attention(q, k, v, **options, backend=backend)
    else:
        packed = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        out = varlen_attention(*packed, offsets, offsets, **options, backend=backend).unflatten(0, q.shape[:2])
    return out[..., :value_size].contiguous() if value_size % 8 else out, None


def _refuse_the_unsupported(module: torch.nn.Module, query: Tensor, dropout: float, given: dict[str, Any]) -> None:
    if dropout:
        raise UnsupportedError(f"dropout is {dropout}, and tilewave is for inference; call model.eval()")
    if query.requires_grad and getattr(module, "training", False):
        raise UnsupportedError("the model is in training mode, and tilewave has no backward pass; call model.eval()")
    if given.get("output_attentions"):
        raise UnsupportedError("output_attentions is set, and tilewave never forms the attention weights; use 'eager'")
    for name in ("indices", "block_indices", "sinks"):  # sparse attention, and a sink for each query
        if given.get(name) is not None:
            raise UnsupportedError(f"the model passes {name} to its attention, which tilewave lacks; use 'eager'")


def _visibility(module: Any, mask: Tensor | None, q: Tensor, k: Tensor, given: dict[str, Any]) -> dict[str, Any]:
    """The options that say which keys each query sees."""
    queries, keys, bias = q.shape[1], k.shape[1], given.get("position_bias")
    if mask is None:  # as PyTorch's `is_causal`: the first query sees only the first key
        causal = getattr(module, "is_causal", True) if given.get("is_causal") is None else given["is_causal"]
        options: dict[str, Any] = {"causal": bool(causal and queries > 1)}
        if options["causal"] and queries != keys:
            options["q_start"] = torch.zeros(len(q), dtype=torch.int32, device=q.device)
    elif isinstance(mask, Described) and mask.describes(len(q), queries, keys, biased=bias is not None):
        options = dict(mask.options)
    else:
        options = {"mask": mask[..., :keys]}

    if bias is not None:
        other = options.get("mask")
        if other is not None:
            bias = bias.masked_fill(~other, -torch.inf) if other.dtype == torch.bool else bias + other
        options["mask"] = bias
    if (offsets := given.get("cu_seq_lens_q")) is not None:
        if len(q) > 1 or queries != keys or options.keys() & {"mask", "kv_start"}:
            raise UnsupportedError("cu_seq_lens_q needs one row of packed sequences, with no mask and an empty cache")
        options = {name: options[name] for name in ("causal", "window") if name in options} | {"cu_seqlens": offsets}
    return options
