"""`audit` on tilewave's own kernels. They are compiled in other processes, since this one may be interpreting."""

import json
import re

import pytest
import torch
from support import DEVICE, python, tilewave

from tilewave import target as targets
from tilewave.tools.audit import coverage

pytest.importorskip("triton")

PREFILL = "^prefill d128 float16 paged$"


@pytest.mark.parametrize(
    ("target", "only", "instruction"),
    [
        ("gfx1151", PREFILL, "v_wmma_f32_16x16x16_f16"),
        ("gfx942", PREFILL, "v_mfma_f32_"),
        ("sm_90", "^hopper_prefill d128 float16 paged", "wgmma"),
    ],
)
def test_prefill_is_on_matrix_cores_without_spills(target, only, instruction):
    result = tilewave("audit", "--target", target, "--only", only, "--json")
    (kernel,) = json.loads(result.stdout)["kernels"]
    assert (result.returncode, kernel["op"], kernel["target"], kernel["spills"]) == (0, "attention", target, 0)
    assert kernel["matrix_instruction"].startswith(instruction)
    assert 64 < kernel["registers"] <= 256
    assert 0 < kernel["shared_bytes"] <= kernel["shared_limit"]


def test_the_bounds_on_strix_halo():
    least = {
        "prefill d128 float16 paged": 0.45,
        "prefill d128 float16 paged q8_0": 0.35,
        "decode d128 float16 paged q8_0": 2.5,
        "gemv q4_K float16 1 rows": 2.5,
        "gemm q4_K float16 512 rows": 0.5,
        "grouped_gemm q4_K float16 512 tokens": 0.5,
        "grouped_gemm q4_K float16 2048 tokens": 0.5,
    }
    result = tilewave("audit", "--target", "gfx1151", "--only", f"^({'|'.join(least)})$", "--json")
    kernels = {kernel["name"]: kernel for kernel in json.loads(result.stdout)["kernels"]}
    loops = [(name, loop) for name in least for loop in kernels[name]["loops"]]
    assert [name for name, loop in loops if loop["bound_without_conflicts"] < least[name]] == []
    conflicts = {name: loop["conflicts"] for name, loop in loops if loop["conflicts"]}
    assert not any("gemm" in name for name in conflicts)
    # Decode's 16 stores of V are not swizzled, and lose four clocks each.
    assert conflicts["decode d128 float16 paged q8_0"] == max(conflicts.values()) == 64
    prefill = kernels["prefill d128 float16 paged"]
    assert prefill["loops"][0]["matrix"] == 2 * 16 * 128 * 16 // 16**3  # of a wave's 16 rows and a step's 16 keys
    assert prefill["occupancy"] * 4 % 8 == 0  # whole workgroups


def test_hot_loops_on_nvidia_are_labelled_as_estimates():
    result = tilewave("audit", "--target", "sm_86", "--only", PREFILL)
    assert re.search(
        r"estimated bound.*\| prefill d128 float16 paged +\| 64 .*% of the matrix rate", result.stdout, re.S
    )


def test_a_binary_is_found_in_the_cache_whatever_was_compiled_before():
    code = """
import sys
from tilewave import target
from tilewave.tools.audit import coverage, kernels

cases = list({case.op: (name, case) for name, case in coverage.cases()}.values())
print(sorted(build.identity for build in kernels.builds(cases[:: int(sys.argv[1])], [target.named("sm_90")])))
"""
    forwards, backwards = (python("-c", code, step) for step in (1, -1))
    assert "sm_90" in forwards.stdout, forwards.stderr
    assert forwards.stdout == backwards.stdout


def test_triton_finds_no_leak_at_exit():
    result = tilewave("audit", "--target", "sm_86", "--only", PREFILL)
    assert (result.returncode, "leaked" in result.stderr) == (0, False)


def audit_with(tile, target, *flags):
    code = f"""
from tilewave.cli import main
from tilewave.ops.attention import tiles
tiles.choose = lambda *_: tiles.Tiles(tiles.Tile(16, 32, 4), tiles.{tile})
main()"""
    return python("-c", code, "audit", "--target", target, "--only", PREFILL, *flags)


@pytest.mark.parametrize(
    ("tile", "target", "words"),
    [
        ("Tile(128, 32, 4)", "gfx1151", r"spills \d+ vector registers"),
        ("Tile(128, 32, 8, resident=3)", "sm_86", r"spills \d+ bytes"),
        ("Tile(128, 64, 8, 5)", "sm_86", r"needs \d+ bytes of shared memory"),
        ("Tile(100, 32, 4)", "gfx942", "does not compile"),
    ],
)
def test_a_bad_tile_fails_the_gate(tile, target, words):
    result = audit_with(tile, target)
    assert result.returncode == 1
    assert re.search(f"FAIL {target} prefill d128 float16 paged: .*{words}", result.stdout)


def test_a_kernel_off_the_matrix_cores_fails():
    from tilewave.tools.audit.baseline import faults
    from tilewave.tools.audit.record import Kernel

    kernel = Kernel("prefill", "attention", "gfx1151", 90, 0, 0, 0, needs_matrix_instruction=True)
    assert list(faults(kernel)) == ["has no matrix instruction"]


def test_every_op_and_both_sides_of_2_gib_are_covered():
    from tilewave.tools import check

    cases = [case for _, case in coverage.cases()]
    assert {case.op for case in cases} == {listed.op for listed in check.built_in()}
    for size in (64, 128, 256, 512, 576):
        caches = [c.build(torch.device("meta")).args[1] for c in cases if c.op == "attention" and c.size == size]
        assert {cache.nbytes > 2**31 for cache in caches} == {False, True}


@pytest.mark.parametrize("flags", [("--target", "gfx906"), ("--only", "("), ("--target", "sm_80", "--only", "none")])
def test_bad_usage(flags):
    result = tilewave("audit", *flags)
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)


@pytest.mark.gpu
def test_registers_equal_those_of_the_loaded_kernels():
    from tilewave.runtime.compat import compiler
    from tilewave.tools.audit import kernels

    target, name = targets.installed(DEVICE.index), "d128 float16 paged"
    report = json.loads(tilewave("audit", "--target", target.name, "--only", f" {name}$", "--json").stdout)
    trial = dict(coverage.cases())[name].build(DEVICE)
    loaded = {}
    for backend in ("triton", None):
        assert trial.error(trial.run(backend)) <= trial.limit
        launches = kernels.explain(trial.function, *trial.args, **trial.kwargs, backend=backend).plan.launches
        for launch, binary in zip(launches, compiler.load(launches, target, DEVICE.index), strict=True):
            loaded.setdefault(f"{launch.name} {name}", set()).add(binary.n_regs)
    assert len(report["kernels"]) >= 4
    for kernel in report["kernels"]:
        assert kernel["registers"] in loaded[kernel["name"]]
