"""Triton's TMA descriptors, copied by their private fields."""

from collections.abc import Sequence
from typing import Any


class _Address(int):
    """All that Triton's launcher asks of a descriptor's tensor."""

    def data_ptr(self) -> int:
        return int(self)


def rebased(descriptor: Any, address: int, shape: Sequence[int], strides: Sequence[int]) -> Any:
    """A copy of a TMA descriptor for another tensor, without repeating its checks."""
    copy = object.__new__(type(descriptor))
    copy.__dict__ = {**descriptor.__dict__, "base": _Address(address), "shape": shape, "strides": strides}
    return copy
