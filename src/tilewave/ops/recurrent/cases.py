"""Cases for the recurrences."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal

import torch
from torch.nn.functional import normalize

from tilewave.ops import recurrent
from tilewave.ops.attention.cases import LIMITS
from tilewave.ops.case import Random, Trial, nmse
from tilewave.ops.recurrent import reference
from tilewave.ops.recurrent.problem import RULES
from tilewave.runtime.buffer import type_name


@dataclass(frozen=True)
class RecurrenceCase:
    op: str
    shape: tuple[int, int, int, int] = (2, 5, 2, 64)
    dtype: torch.dtype = torch.float32
    state: Literal["given", "absent", "in place"] = "given"
    strided: bool = False  # no tensor's last axis is contiguous, and the decay is float32

    @property
    def name(self) -> str:
        return f"{type_name(self.dtype)},{'x'.join(map(str, self.shape))},state {self.state}{',strided' * self.strided}"

    @property
    def operations(self) -> int:
        return prod(self.shape) * self.shape[3] * (9 if self.op == "rwkv7" else 5)

    @property
    def bytes_moved(self) -> int:
        batch, _, heads, size = self.shape
        return 8 * batch * heads * size**2 + (len(RULES[self.op]) + 1) * prod(self.shape) * self.dtype.itemsize

    def build(self, device: torch.device) -> Trial:
        random, (batch, _, heads, size) = Random(device), self.shape
        inputs = {name: random.normal(*self.shape, dtype=self.dtype) for name in RULES[self.op]}
        inputs["decay"] = (inputs["decay"] + 2).sigmoid().to(torch.float32 if self.strided else self.dtype)
        if self.op == "rwkv6":
            inputs["u"] = random.normal(heads, size, dtype=self.dtype)
        if self.op == "rwkv7":  # as the model makes them, which keeps the state from growing
            inputs["a"] = -normalize(inputs["a"], dim=-1)
            inputs["b"] = -inputs["a"] * inputs["b"].sigmoid()
        start = random.normal(batch, heads, size, size) * (self.state != "absent")
        kwargs = inputs | ({} if self.state == "absent" else {"state": start.clone()})
        if self.strided:
            kwargs = {name: tensor.mT.contiguous().mT for name, tensor in kwargs.items()}
        if self.state == "in place":
            kwargs["state_out"] = kwargs["state"]

        def error(result: Any) -> float:
            """The NMSE of the output. The state is float32, and counts in proportion to that type's limit."""
            place = device if device.type == "cuda" else torch.device("cpu")  # other devices may lack float64
            given = {name: tensor.to(place) for name, tensor in inputs.items()}
            out, state = reference.recur(self.op, given, start.to(place), size**-0.5)
            errors = [nmse(result[0], out), nmse(result[1], state) * LIMITS[self.dtype] / LIMITS[torch.float32]]
            if self.state != "absent" and not torch.equal(
                kwargs["state"], result[1] if "state_out" in kwargs else start
            ):
                return torch.inf
            return max(errors)

        return Trial(getattr(recurrent, self.op), (), kwargs, error, LIMITS[self.dtype])


def conformance() -> Iterator[RecurrenceCase]:
    for base in map(RecurrenceCase, RULES):
        yield replace(base, state="absent")
        yield replace(base, shape=(1, 3, 2, 128), dtype=torch.bfloat16, state="in place")
        yield replace(base, shape=(2, 4, 1, 41), dtype=torch.float16, strided=True)
        yield replace(base, shape=(1, 1, 1, 256))
        yield replace(base, shape=(1, 0, 2, 64))
