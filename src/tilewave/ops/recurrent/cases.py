"""Cases for the recurrences."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from math import prod
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize

from tilewave.ops import recurrent
from tilewave.ops.attention.cases import LIMITS
from tilewave.ops.case import Random, Trial, nmse
from tilewave.ops.recurrent import reference
from tilewave.ops.recurrent.problem import DELTA, MAMBA2, RULES
from tilewave.runtime.tensor_spec import type_name


@dataclass(frozen=True)
class RecurrenceCase:
    op: str
    shape: tuple[int, int, int, int] = (2, 5, 2, 64)
    dtype: torch.dtype = torch.float32
    state: Literal["given", "absent", "in place"] = "given"
    strided: bool = False  # no tensor's last axis is contiguous, and the decay is float32
    lengths: tuple[int, ...] = ()  # of packed sequences, in place of the shape's batch and tokens
    slots: tuple[int, ...] = ()
    values: tuple[int, int] | None = None  # the value heads and their size, if they differ
    kept: tuple[int, ...] = ()  # of each packed sequence's tokens, by its state

    @property
    def name(self) -> str:
        options = {"lengths": self.lengths, "slots": self.slots, "values": self.values, "kept": self.kept}
        words = [
            type_name(self.dtype),
            "x".join(map(str, self.shape)),
            f"state {self.state}",
            *["strided"] * self.strided,
        ]
        return ",".join(words + [f"{name}={value}" for name, value in options.items() if value])

    @property
    def operations(self) -> int:
        return prod(self._value_shape) * self.shape[3] * {"rwkv7": 9, DELTA: 7}.get(self.op, 5)

    @property
    def bytes_moved(self) -> int:
        batch, _, heads, size = self._value_shape
        like_keys = 2 if RULES[self.op].decays_by_head else len(RULES[self.op].inputs) - 1
        elements = like_keys * prod(self.shape) + 2 * prod(self._value_shape)
        return 8 * batch * heads * size * self.shape[3] + elements * self.dtype.itemsize

    @property
    def _value_shape(self) -> tuple[int, ...]:
        tokens = (1, sum(self.lengths)) if self.lengths else self.shape[:2]
        return *tokens, *(self.values or self.shape[2:])

    def build(self, device: torch.device) -> Trial:
        random, (batch, _, heads, size) = Random(device), self._value_shape
        inputs = self._inputs(random)
        count = max(self.slots) + 2 if self.slots else len(self.lengths) or batch
        start = random.normal(count, heads, self.shape[3], size) * (self.state != "absent")
        kwargs = inputs | ({} if self.state == "absent" else {"state": start.clone()})
        if self.strided:
            kwargs = {name: x.mT.contiguous().mT if x.ndim > 1 else x for name, x in kwargs.items()}
        if self.state == "in place":
            kwargs["state_out"] = kwargs["state"]
        if self.lengths:
            kwargs["cu_seqlens"] = random.indices([0, *accumulate(self.lengths)])
        if self.slots:
            kwargs["state_slots"] = random.indices(self.slots, torch.int64)
        # The chunked form multiplies in 16 bits. Otherwise the state is as exact as float32.
        rounds = RULES[self.op].decays_by_head and self._value_shape[1] >= 16
        state_limit = LIMITS[self.dtype if rounds else torch.float32]

        def error(result: Any) -> float:
            """The NMSE of the output. The state's counts in proportion to its own limit."""
            place = device if device.type == "cuda" else torch.device("cpu")  # other devices may lack float64
            out, state = self._truth({name: tensor.to(place) for name, tensor in inputs.items()}, start.to(place))
            in_place = "state_out" in kwargs or self.slots
            if self.state != "absent" and not torch.equal(kwargs["state"], result[1] if in_place else start):
                return torch.inf
            return max(nmse(result[0], out), nmse(result[1], state) * LIMITS[self.dtype] / state_limit)

        if self.kept:
            state, scale = kwargs["state"], None if self.op == DELTA else 1.0
            keywords: dict[str, Any] = {name: kwargs[name] for name in ("cu_seqlens", "state_slots")}
            keywords |= {"kept": random.indices(self.kept), "scale": scale}
            arguments = (self.op, inputs, state)
            return Trial(
                recurrent.layer_recurrence, arguments, keywords, lambda out: error((out, state)), LIMITS[self.dtype]
            )
        return Trial(getattr(recurrent, self.op), (), kwargs, error, LIMITS[self.dtype])

    def _inputs(self, random: Random) -> dict[str, Tensor]:
        """As the models make them, which keeps the state from growing."""
        values = self._value_shape
        shapes = {"v": values, "x": values} | dict.fromkeys(("log_decay", "beta", "dt"), values[:3])
        keys = (*values[:2], *self.shape[2:])
        inputs = {name: random.normal(*shapes.get(name, keys), dtype=self.dtype) for name in RULES[self.op].inputs}
        decay_type = torch.float32 if self.strided else self.dtype
        if self.op == MAMBA2:
            inputs["a"] = -random.normal(values[2]).exp()
            if self.state == "absent":  # with nothing optional
                return inputs | {"dt": (inputs["dt"] - 3).exp()}
            return inputs | {"d": random.normal(values[2]), "dt_bias": random.normal(values[2]) - 3}
        if self.op == DELTA:
            inputs |= {name: normalize(inputs[name] + 0.5, dim=-1) for name in ("q", "k")}  # so that keys overlap
            inputs["log_decay"] = logsigmoid(2 * inputs["log_decay"] + 5).to(decay_type)
            return inputs | {"beta": inputs["beta"].sigmoid()}
        inputs["decay"] = (inputs["decay"] + 2).sigmoid().to(decay_type)
        if self.op == "rwkv6":
            inputs["u"] = random.normal(*self.shape[2:], dtype=self.dtype)
        if self.op == "rwkv7":
            inputs["a"] = -normalize(inputs["a"], dim=-1)
            inputs["b"] = -inputs["a"] * inputs["b"].sigmoid()
        return inputs

    def _truth(self, inputs: dict[str, Tensor], start: Tensor) -> tuple[Tensor, Tensor]:
        scale = self.shape[3] ** -0.5
        if not self.lengths and not self.slots:
            return reference.recur(self.op, inputs, start, scale)
        axis, sizes = (1, list(self.lengths)) if self.lengths else (0, [1] * self.shape[0])
        states, outs = start.double(), []
        for sequence, slot in enumerate(self.slots or range(len(sizes))):
            part = {name: x if x.ndim < 3 else x.split(sizes, axis)[sequence] for name, x in inputs.items()}
            out, state = reference.recur(self.op, part, start[slot, None], scale)
            if self.kept:
                kept = {name: x if x.ndim < 3 else x[:, : self.kept[sequence]] for name, x in part.items()}
                state = reference.recur(self.op, kept, start[slot, None], scale)[1]
            outs.append(out * (slot >= 0))
            if slot >= 0:
                states[slot] = state[0]
        return torch.cat(outs, axis), states


def conformance() -> Iterator[RecurrenceCase]:
    for base in map(RecurrenceCase, RULES):
        yield replace(base, state="absent")
        yield replace(base, shape=(1, 3, 2, 128), dtype=torch.bfloat16, state="in place")
        yield replace(base, shape=(2, 4, 1, 41), dtype=torch.float16, strided=True)
        yield replace(base, shape=(1, 1, 1, 256))
        yield replace(base, shape=(1, 0, 2, 64))
        yield replace(base, lengths=(3, 0, 1, 4))
        yield replace(base, lengths=(3, 2, 0, 1), slots=(2, -1, 3, 0))
        yield replace(base, shape=(3, 1, 2, 64), slots=(4, -1, 1))
    with_drafts: dict[str, Any] = {"lengths": (4, 4, 3, 2), "slots": (2, 0, -1, 3), "kept": (0, 2, 1, 2)}
    yield RecurrenceCase("rwkv7", **with_drafts)
    for rule in (DELTA, MAMBA2):
        grouped = RecurrenceCase(rule, (2, 5, 2, 32), values=(6, 40))
        yield grouped
        yield replace(grouped, **with_drafts)
        for dtype in (torch.float16, torch.bfloat16):
            yield replace(grouped, shape=(2, 70, 2, 32), dtype=dtype, state="absent")
            yield replace(grouped, lengths=(33, 1, 0, 64, 20, 5), slots=(5, 0, 1, 3, -1, 2), dtype=dtype)
        yield RecurrenceCase(rule, (1, 100, 1, 128), torch.float16, "in place")
        yield RecurrenceCase(rule, (1, 40, 2, 41), torch.float16, strided=True)
        yield RecurrenceCase(rule, (1, 40, 1, 256), torch.bfloat16, values=(1, 40))
