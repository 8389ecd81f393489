"""Keeps a call from reading what it has already overwritten, where an input and a result share memory."""

from typing import Any

import torch
from torch import Tensor


def overlap(a: Any, b: Any) -> bool:
    """Whether the spans of two dense tensors meet. Anything else is left to the op's own checks."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)) or a.is_meta or b.is_meta:
        return False
    if a.layout != torch.strided or b.layout != torch.strided or a.is_nested or b.is_nested:
        return False
    if a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr() or not (a.numel() and b.numel()):
        return False
    return a.data_ptr() < _end(b) and b.data_ptr() < _end(a)


def apart_from(source: Any, *results: Any, in_place: bool = False) -> Any:
    """`source`, or a copy if it meets one of the results. An op that works `in_place` needs none for the same view."""
    for result in results:
        if overlap(source, result) and not (in_place and _same_view(source, result)):
            return source.clone()
    return source


def _end(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize


def _same_view(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.shape, a.stride(), a.dtype) == (b.data_ptr(), b.shape, b.stride(), b.dtype)
