"""AMD machine code, emulated. Kernels are compiled in other processes, since this one may be interpreting."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import python, tilewave

pytest.importorskip("triton")

from tilewave.target import TARGETS
from tilewave.tools.emulator.errors import KernelFault, NotEmulatedError
from tilewave.tools.emulator.launcher import Kernel

TESTS = Path(__file__).parents[1]
SAMPLE = r"^attention\(paged,float16,1x300.*num_splits=3|^(expert_)?linear\(q4_K,float16,[19]x256|^route|^sample"


@pytest.mark.parametrize("target", ["gfx1151", "gfx1201", "gfx942"])
def test_a_sample_of_the_cases(target):
    result = tilewave("check", "--target", target, "-p", SAMPLE, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["device"], report["totals"]["not_supported"]) == (0, f"{target} (emulated)", 0)
    assert {case["op"] for case in report["cases"]} >= {"attention", "expert_linear", "route", "sample"}


def test_the_8_bit_matmul_on_rdna4():
    result = tilewave("check", "--target", "gfx1201", "-p", r"^linear\(q8_0,.*8-bit", "--json")
    assert (result.returncode, len(json.loads(result.stdout)["cases"])) == (0, 1)


@pytest.mark.parametrize("flags", [("sm_90",), ("gfx90a",), ("gfx1151", "-b", "torch")])
def test_bad_usage(flags):
    result = tilewave("check", "--target", *flags)
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)


PLANTING = r"""
import json, re, sys, torch
from tilewave.ops.attention.cases import AttentionCase
from tilewave.ops.linear.cases import LinearCase
from tilewave.tools import check, emulator

cases = {"attention": AttentionCase("paged", ((45, 140), (1, 300))), "linear": LinearCase("q8_0", 1, 40, 4064)}
for op, pattern, replacement in json.load(sys.stdin):
    emulator._kernel = lambda assembly, *others: emulator.Kernel(re.sub(pattern, replacement, assembly), *others)
    with emulator.emulating(emulator.emulated("gfx1151")):
        print(check.judge((op, op, cases[op]), torch.device("cpu"), "triton").reason)
"""
FAULTS = [
    ("attention", "nothing", "", "None"),
    ("linear", "nothing", "", "None"),
    ("linear", r"neg_lo:\[1,1,0\]", "neg_lo:[0,1,0]", "NMSE"),
    ("linear", r"s_waitcnt vmcnt\(\d+\)", "s_nop 0", "before the wait"),
    ("linear", "0x80000000", "0x7000000", "in a tensor of"),
    ("attention", "s_barrier", "s_nop 0", "race in LDS"),
    ("attention", r"s_waitcnt lgkmcnt\(0\)(\n\t(\.loc.*\n\t)?s_barrier)", r"s_nop 0\1", "under way"),
    ("attention", "v_permlanex16", "v_permlane16", "NMSE"),
    ("attention", "v_exp_f32", "v_exp_legacy_f32", "does not know"),
]


def test_planted_faults_are_caught():
    reasons = python("-c", PLANTING, stdin=json.dumps([fault[:3] for fault in FAULTS])).stdout.splitlines()
    assert [(fault, reason) for fault, reason in zip(FAULTS, reasons, strict=True) if fault[3] not in reason] == []


GENERATING = """
import sys, numpy, torch, tilewave as tw
from tilewave.ops.case import nmse
from tilewave.tools import emulator

expected = numpy.load(sys.argv[1] + "/expected.npz")
tokens, want = expected["tokens"][:16].tolist(), torch.from_numpy(expected["logits"][:16])
with emulator.emulating(emulator.emulated("gfx1151")):
    model = tw.load(sys.argv[1] + "/model.gguf", device="cpu", dtype="float16", backend="triton")
    reply = model.generate(tokens, max_new_tokens=2)
    print(nmse(model.logits(tokens), want), reply)
print(tw.load(sys.argv[1] + "/model.gguf", device="cpu").generate(tokens, max_new_tokens=2))
"""


def test_a_quantized_mixture_of_experts_generates():
    emulated, exact = python("-c", GENERATING, TESTS / "models/reference/gpt-oss").stdout.splitlines()
    error, reply = emulated.split(" ", 1)
    assert (float(error) < 1e-4, reply) == (True, exact)


@pytest.mark.parametrize(("target", "last"), [("gfx1151", "grouped_gemm"), ("sm_90", "hopper_grouped_gemm")])
def test_tritons_launchers_pass_on_what_was_planned(target, last):
    if torch.cuda.is_available() and bool(torch.version.hip) == target.startswith("gfx"):
        pytest.skip("PyTorch loads the real driver, in place of the stand-in")
    result = python(TESTS / "stand_in_driver.py", target, CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    assert (result.returncode, result.stdout.split()[-1:]) == (0, [last]), result.stderr


def lanes_after(code):
    """Run RDNA3 assembly in one wave, with its lane in v0. Returns v1."""
    code = f"{code}; s_load_b64 s[2:3], s[0:1], 0; v_lshlrev_b32 v0, 2, v0; s_waitcnt lgkmcnt(0); "
    code += "global_store_b32 v0, v1, s[2:3]; s_endpgm"
    settings = ["kernarg_size 24", "user_sgpr_count 2", "private_segment_fixed_size 0"]
    settings += [f"system_sgpr_workgroup_id_{axis} 0" for axis in "xyz"]
    lines = [*code.split("; "), *(f".amdhsa_{own}" for own in settings)]
    lines += [f".offset: {offset} .size: 8 .value_kind: global_buffer" for offset in (0, 8, 16)]
    out = np.zeros(32, np.int32)
    Kernel("".join(f"\t{line}\n" for line in lines), TARGETS["gfx1151"], 1, 128).launch((1,), [out.view(np.uint8)])
    return out.tolist()


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("v_sub_nc_u32_e64 v1, v0, 5 clamp", lambda lane: max(lane - 5, 0)),
        ("v_bfe_i32 v1, v0, 1, 3", lambda lane: (lane // 2 + 4) % 8 - 4),
        (
            "v_mov_b32 v1, 7; v_mov_b32_dpp v1, v0 row_shr:1 row_mask:0xf bank_mask:0xf",
            lambda n: n - 1 if n % 16 else 7,
        ),
        ("v_mov_b32 v1, 1; v_mov_b32 v2, v0; v_dual_mov_b32 v2, v1 :: v_dual_mov_b32 v1, v2", lambda lane: lane),
        ("v_cmp_gt_u32 s4, 3, v0; v_cndmask_b32 v1, -1, v0, s4", lambda lane: lane if lane < 3 else -1),
    ],
)
def test_instructions(code, value):
    assert lanes_after(code) == list(map(value, range(32)))


@pytest.mark.parametrize(
    ("code", "error", "words"),
    [
        ("v_lshlrev_b32 v1, 3, v0; ds_store_b32 v1, v0", KernelFault, "in an LDS of 128"),
        ("v_mov_b32 v1, 0; ds_load_b32 v1, v1", None, ""),
        ("v_mov_b32 v1, 0; ds_load_b32 v1, v1; v_not_b32 v2, v1", KernelFault, "before the wait"),
        ("s_endpgm; v_cube_f32 v1, v0", NotEmulatedError, "v_cube_f32"),
        ("v_add_f32_e64 v1, v0, v0 mul:2", NotEmulatedError, "mul:2"),
    ],
)
def test_rules(code, error, words):
    if error is None:
        assert lanes_after(code) == [-1] * 32  # as LDS begins
    else:
        with pytest.raises(error, match=words):
            lanes_after(code)
