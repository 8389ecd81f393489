"""Cases for `expert_linear`. The truth is a float64 matmul for each expert."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from tilewave.formats.qtensor import values_of
from tilewave.formats.table import FORMATS, named
from tilewave.ops.case import Random, Trial, nmse
from tilewave.ops.experts import expert_linear, project_experts
from tilewave.ops.linear.cases import limit_for, random_weight
from tilewave.ops.linear.problem import Gate
from tilewave.ops.linear.reference import gated
from tilewave.runtime.preference import Rounding
from tilewave.runtime.tensor_spec import type_name


@dataclass(frozen=True)
class ExpertCase:
    format: str
    tokens: int
    experts: int = 5
    chosen: int = 2
    outputs: int = 44
    inputs: int = 256
    dtype: torch.dtype = torch.float16
    routing: Literal["even", "skewed", "wild"] = "even"  # "skewed" gives one expert every token; "wild" has strays
    own_inputs: bool = False  # x is [T, A, K]
    bias: bool = True
    gate: Gate | None = None
    mixed: bool = False  # with routing weights, a shared expert and a residual
    rounds: Rounding = None
    more: str = ""  # the format of a second stack, which has the second half of the outputs

    op = "expert_linear"

    @property
    def name(self) -> str:
        shape = f"{self.tokens}x{self.inputs}x{self.outputs},{self.chosen} of {self.experts} {self.routing}"
        extras = ["own inputs" * self.own_inputs, "no bias" * (not self.bias), self.gate, "mixed" * self.mixed]
        extras += ["8-bit" * bool(self.rounds), self.more]
        return ",".join(filter(None, [self.format, type_name(self.dtype), shape, *extras]))

    @property
    def operations(self) -> int:
        return 2 * self.tokens * self.chosen * self.outputs * self.inputs

    @property
    def bytes_moved(self) -> int:
        used = len(self._choices(Random(torch.device("cpu"))).unique())
        activations = self.tokens * (self.inputs + self.chosen * self.outputs) * self.dtype.itemsize
        return named(self.format).nbytes(used * self.outputs * self.inputs) + activations

    def build(self, device: torch.device) -> Trial:
        random, dtype = Random(device), self.dtype
        experts = random.indices(self._choices(random), torch.int64 if self.routing == "wild" else torch.int32)
        shape = self.experts, self.outputs // (2 if self.more else 1), self.inputs
        weight, *more = stacks = [
            random_weight(shape, name, dtype, random) for name in (self.format, self.more) if name
        ]
        x = random.normal(self.tokens, *[self.chosen] * self.own_inputs, self.inputs, dtype=dtype)
        bias = random.normal(self.experts, self.outputs, dtype=dtype) if self.bias else None
        if self.gate == "clamped" and bias is not None and not bias.is_meta:
            bias *= 6  # so that the clamps act
        fused: dict[str, Any] = {"more": more[0]} if more else {}
        if self.mixed:
            fused["routing_weights"] = random.normal(self.tokens, self.chosen + 1)
            fused |= {name: random.normal(self.tokens, self.outputs, dtype=dtype) for name in ("shared", "residual")}

        def error(out: Tensor) -> float:
            inputs = (x if self.own_inputs else x[:, None].expand(-1, self.chosen, -1)).double()
            sums = inputs.new_zeros(self.tokens, self.chosen, self.outputs)
            for expert in range(self.experts):
                matrix = torch.cat([values_of(stack[expert], torch.float64) for stack in stacks])
                sums[experts == expert] = inputs[experts == expert] @ matrix.T
                sums[experts == expert] += 0 if bias is None else bias[expert]
            want = gated(sums, self.gate)
            if self.mixed:
                terms = torch.cat([want, fused["shared"][:, None]], 1)
                want = torch.einsum("ta,tan->tn", fused["routing_weights"].double(), terms) + fused["residual"]
            return nmse(out, want)

        few = self.tokens == 1 or 2 * self.tokens * self.chosen <= self.experts
        limit = limit_for(self.format, dtype, self.rounds, is_one_row=few)
        if self.gate or fused or self.rounds:
            fused |= {"gate": self.gate, "rounds": self.rounds}
            return Trial(project_experts, (x, weight, experts, bias), fused, error, limit)
        return Trial(expert_linear, (x, weight, experts, bias), {}, error, limit)

    def _choices(self, random: Random) -> Tensor:
        scores = torch.rand(self.tokens, self.experts + 2 * (self.routing == "wild"), generator=random.host)
        scores[:, 1:2] += self.routing == "skewed"
        choices = scores.topk(self.chosen).indices
        if self.routing == "wild":  # the second stray would pass for expert 0 in 32 bits
            return torch.where(choices > self.experts, 2**32, choices - 1)
        return choices


def conformance() -> Iterator[ExpertCase]:
    for format in FORMATS.values():
        if format.fused or format.name in ("f8_e4m3", "f16"):
            yield from (ExpertCase(format.name, tokens, experts=3) for tokens in (1, 9))
    for tokens in (1, 70):
        yield ExpertCase("q8_0", tokens, chosen=6, routing="wild", dtype=torch.bfloat16)
        yield ExpertCase("q4_K", tokens, outputs=152, gate="silu", bias=False, routing="skewed")
        yield ExpertCase("mxfp4", tokens, inputs=96, gate="clamped")
        yield ExpertCase("q5_0", tokens, inputs=96, own_inputs=True, mixed=True)
    yield ExpertCase("q6_K", 2, experts=24, chosen=6, routing="wild", own_inputs=True, mixed=True)
    yield ExpertCase("q4_K", 1, chosen=3, own_inputs=True, mixed=True, bias=False, dtype=torch.bfloat16)
    yield ExpertCase("q4_K", 90, experts=3, gate="silu", rounds=True)
    yield ExpertCase("f8_block", 90, experts=3, own_inputs=True, mixed=True, rounds=True)
    yield ExpertCase("mxfp4", 520, experts=2, inputs=128, gate="clamped")
    yield ExpertCase("q6_K", 3, experts=16, gate="gelu")
    yield ExpertCase("q8_0", 50, outputs=200, inputs=704, own_inputs=True, mixed=True)
    yield ExpertCase("q4_K", 300, experts=2, chosen=1, routing="skewed")
    yield ExpertCase("q4_K", 9, dtype=torch.float32, own_inputs=True)
    yield ExpertCase("f32", 9, outputs=7, inputs=41, dtype=torch.float32)
    yield ExpertCase("q4_0", 0)


def on_hopper() -> Iterator[ExpertCase]:
    """The `hopper` back end's tiles of 96, 160 and 192 rows, which have two parts each."""
    for tokens in (200, 340, 420):
        yield ExpertCase("q4_K", tokens, outputs=152, gate="silu", routing="skewed")
        yield ExpertCase("q8_0", tokens, inputs=704, dtype=torch.bfloat16, routing="wild", own_inputs=True, mixed=True)


def on_a_cpu() -> Iterator[ExpertCase]:
    for tokens in (1, 3, 150):
        rounded = ExpertCase("q4_K", tokens, dtype=torch.float32, rounds=True)
        yield replace(rounded, outputs=152, gate="silu", more="q6_K", routing="skewed")
        yield replace(rounded, format="mxfp4", inputs=96, chosen=6, routing="wild", own_inputs=True, mixed=True)
        yield replace(rounded, format="bf16", more="bf16", gate="gelu")
