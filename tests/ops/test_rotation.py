"""The operands of Hopper's long matmuls in 8-bit integers. Their kernels are in Triton, so they run on any machine."""

import pytest
import torch

import tilewave as tw
from tilewave.formats.qtensor import laid_out
from tilewave.formats.random import random_blocks
from tilewave.ops.case import Random, nmse
from tilewave.ops.linear.cases import ROTATED_LIMIT, LinearCase
from tilewave.ops.linear.problem import Settings, check
from tilewave.ops.linear.reference import reference
from tilewave.runtime.launch import Plan
from tilewave.runtime.tensor_spec import describe
from tilewave.target import named

pytest.importorskip("triton")
from tilewave.ops.linear import tiles
from tilewave.ops.linear.hopper.rotation import add_rotation
from tilewave.runtime import replay

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, test_hopper.py runs the whole matmul")
CPU, META = torch.device("cpu"), torch.device("meta")


def multiplied(x, weights, norm=None):
    tensors = {"x": x, "weight": weights[0], "weight1": weights[1]} | ({} if norm is None else {"norm": norm})
    problem = check({name: describe(name, tensor) for name, tensor in tensors.items()}, Settings(2, 0.25, None))
    plan = Plan([])
    add_rotation(plan, problem, named("sm_90"))
    made = {spec.name: torch.full(spec.shape, 99, dtype=spec.dtype) for spec in plan.scratch}
    replay.interpret(Plan(plan.launches), tensors | made)
    x, weight = (made[f"codes of {name}"].double() * made[f"scales of {name}"].T for name in ("x", "weights"))
    return x @ weight.T


def random_weights(inputs, *formats):
    return [laid_out(random_blocks((12, inputs), format, CPU), is_raw=False) for format in formats]


ROWS = {
    "normal": lambda x: x,
    "positive": lambda x: x.relu().square() + 2,
    "beyond float16": lambda x: x * 1e12,
    "under float16": lambda x: x * 1e-12,
    "one large value": lambda x: x.index_fill(1, torch.tensor([77]), 30.0),
}


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize(("inputs", "formats"), [(1280, ("q4_K", "q6_K")), (4128, ("q8_0", "iq4_nl"))])
def test_products_are_those_of_the_plain_operands(kind, inputs, formats):
    x, weights = ROWS[kind](Random(CPU).normal(8, inputs, dtype=torch.bfloat16)), random_weights(inputs, *formats)
    assert nmse(multiplied(x, weights), reference(x, weights, 0)) < ROTATED_LIMIT


@pytest.mark.parametrize(
    ("format", "rows", "outputs", "rounds", "rotates"),
    [
        ("q4_K", 2048, 28672, "auto", True),
        ("q4_K", 8192, 2048, "auto", False),
        ("q4_K", 8192, 2048, True, True),
        ("q4_K", 1024, 28672, True, False),
        ("q4_K", 8192, 1024, True, False),
        ("q4_K", 2048, 151936, True, False),
        ("mxfp4", 2048, 28672, True, False),
    ],
)
def test_which_matmuls_are_rotated(format, rows, outputs, rounds, rotates):
    x, weight = torch.empty(rows, 4096, dtype=torch.float16, device=META), random_blocks((outputs, 4096), format, META)
    problem = check({"x": describe("x", x), "weight": describe("weight", weight)}, Settings(1, 0.0, None, rounds))
    assert tiles.rotates(problem) == rotates


def test_the_portable_kernels_keep_16_bits_beside_it():
    trial = LinearCase("q5_0", 128, 576, 576, rounds="auto").build(META)
    report = tw.explain(trial.function, *trial.args, **trial.kwargs, target="sm_90")
    assert "gemm" in [launch.name for launch in report.launches]


def test_norm_comes_first():
    random, weights = Random(CPU), random_weights(1024, "q5_K", "iq3_s")
    x, norm = random.normal(8, 1024, dtype=torch.float16), random.normal(1024, dtype=torch.float16)
    assert nmse(multiplied(x, weights, norm), reference(x, weights, 0, norm, 0.25)) < ROTATED_LIMIT


@pytest.mark.parametrize("is_normed", [False, True])
def test_rows_of_zeros_and_rows_that_are_not_finite_stay_so(is_normed):
    x = Random(CPU).normal(4, 1024, dtype=torch.float16)
    x[0], x[1, 700], x[2, 3] = 0, torch.nan, torch.inf
    out = multiplied(x, random_weights(1024, "q4_0", "q4_K"), torch.ones(1024).half() if is_normed else None)
    assert (out[0] == 0).all()
    assert out[1:3].isnan().all()
    assert out[3].isfinite().all()
