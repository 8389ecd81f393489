"""`audit --log` on real output of clang 19 and 22 and nvcc 13. Each log's first line is the command that made it."""

import json
import re
from itertools import chain, zip_longest
from pathlib import Path

import pytest
from support import python, tilewave

from tilewave.tools import files
from tilewave.tools.audit.logs import MAX_OPEN, Log
from tilewave.tools.audit.names import identify

LOGS = Path(__file__).with_name("logs")
SAVED = Path(__file__).with_name("baseline-v1.json")
TARGETS = ("gfx908", "gfx1100", "sm_80", "sm_90")
NAMES = ["attn_tile<128, true>", "attn_tile<400, true>", "attn_tile<64, false>", "kv::copy_page<short>"]
NAMES += ["rope_apply<float, 1>", "rope_apply<float, 8>"]

# From the assembly's metadata and from cuobjdump, for the regressed build.
FIGURES = {
    "gfx908": {
        "scalar_registers": [21, 20, 21, 10, 12, 16],
        "registers": [222, 255, 110, 2, 24, 256],
        "accumulator_registers": [0, 256, 0, 0, 0, 256],
        "scratch_bytes": [0, 376, 0, 0, 0, 272],
        "occupancy": [1, 1, 2, 10, 10, 1],
        "spills": [0, 93, 0, 0, 0, 67],
    },
    "gfx1100": {
        "scalar_registers": [10, 10, 10, 6, 10, 10],
        "registers": [159, 256, 93, 2, 25, 256],
        "scratch_bytes": [0, 1652, 0, 0, 0, 1112],
        "occupancy": [9, 5, 16, 16, 16, 5],
        "spills": [0, 815, 0, 0, 0, 536],
    },
    "sm_80": {
        "registers": [140, 32, 72, 8, 24, 32],
        "scratch_bytes": [0, 1704, 0, 0, 0, 1736],
        "spills": [0, 3244, 0, 0, 0, 3212],
    },
    "sm_90": {
        "registers": [142, 32, 72, 10, 26, 32],
        "scratch_bytes": [0, 1616, 0, 0, 0, 1728],
        "spills": [0, 3168, 0, 0, 0, 3212],
    },
}


def log(target, variant="regressed"):
    return LOGS / f"{target}-{variant}.log"


def lines(target, variant="regressed"):
    return log(target, variant).read_text().splitlines()


def assert_figures(kernels, target):
    assert [kernel.name for kernel in kernels] == NAMES
    for figure, values in (FIGURES[target] | {"shared_bytes": [1024] * 3 + [0] * 3, "error": [None] * 6}).items():
        assert [getattr(kernel, figure) for kernel in kernels] == values, figure


def each_line(change):
    return lambda text: "".join(change(number, line) + "\n" for number, line in enumerate(text.splitlines())).encode()


SAVED_AS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "other bytes": lambda text: b"\xff\x00\x80 caf\xe9\n" + text.encode(),
    "colours": each_line(lambda n, line: "\x1b[1m" + line.replace("remark: ", "\x1b[0m\x1b[0;1;34mremark: \x1b[0m")),
    "timestamps": each_line(lambda n, line: f"build\tCompile\t2026-01-02T03:04:{n % 60:02}.{n:07}Z {line}"),
    "counters": each_line(lambda n, line: f"[{n}/300] {line}"),
    "remark first": each_line(lambda n, line: re.sub(r"^(\S+) remark:", r"remark: \1", line)),
    "windows": each_line(lambda n, line: "3>" + re.sub(r"^src/(\S+):(\d+):(\d+):", r"C:\\my src\\\1(\2,\3):", line)),
    "no location": each_line(lambda n, line: re.sub(r"^\S+ remark:", "ld.lld: remark: <unknown>:0:0:", line)),
}


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("target", TARGETS)
def test_figures(target, form, tmp_path):
    (tmp_path / "log").write_bytes(SAVED_AS[form](log(target).read_text()))
    assert_figures(list(Log(files.lines(tmp_path / "log"))), target)


def in_turns(a, b, size):
    blocks = ([run[start : start + size] for start in range(0, len(run), size)] for run in (a, b))
    return [line for pair in zip_longest(*blocks, fillvalue=[]) for line in chain(*pair)]


@pytest.mark.parametrize("size", [1, 2, 3, 7])
@pytest.mark.parametrize("target", TARGETS)
def test_parallel_jobs_that_a_tool_labels(target, size):
    other = [line.replace("attn_tile", "gemm_tile") for line in lines(target, "before")[9:]]
    other = [line.replace("rope_apply", "norm_apply").replace("copy_page", "swap_page") for line in other]
    mixed = Log(
        in_turns([f"#7 0.{n} {line}" for n, line in enumerate(lines(target))], [f"#8 {x}" for x in other], size)
    )
    assert_figures([kernel for kernel in mixed if kernel.name in NAMES], target)
    assert mixed.guesses == 0


@pytest.mark.parametrize("target", ["gfx908", "gfx1100"])
def test_bare_parallel_jobs_in_one_header(target):
    remarks = [line for line in lines(target) if "remark:" in line]
    half = len(remarks) // 6
    for size in (1, half):
        assert_figures(list(Log(in_turns(remarks[: 2 * half], remarks[2 * half :], size))), target)
    interrupted = remarks[:4] + remarks[half : 2 * half] + remarks[4:half] + remarks[2 * half :]
    assert_figures(list(Log(interrupted)), target)


def test_two_nvidia_targets_at_once():
    kernels = list(Log(in_turns(lines("sm_80"), lines("sm_90"), 1)))
    for target in ("sm_80", "sm_90"):
        assert_figures([kernel for kernel in kernels if kernel.target == target], target)


def test_builds_and_overloads_keep_the_worst_figure():
    tile = next(k for k in Log(lines("gfx908") + lines("gfx1100", "before")) if k.name == "attn_tile<400, true>")
    assert (tile.spills, tile.scratch_bytes, tile.registers, tile.occupancy) == (829, 1656, 256, 1)


def test_a_called_function_keeps_its_own_spills():
    called = ["ptxas info    : Function properties for _Z6helperf"]
    called += ["    16 bytes stack frame, 12 bytes spill stores, 12 bytes spill loads"]
    kernels = list(Log(lines("sm_80")[:6] + called + lines("sm_80")[6:]))
    assert [(k.target, k.spills) for k in kernels if k.name == "helper"] == [("sm_80", 12)]
    assert_figures([kernel for kernel in kernels if kernel.name != "helper"], "sm_80")


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("_ZL4normPKfi", "norm"),
        ("_ZN12_GLOBAL__N_14tileILi4EEEvPf", "(anonymous namespace)::tile<4>"),
        ("_ZN12_GLOBAL__N_14tileEPf.intern.1a2b", "(anonymous namespace)::tile"),
        ("_ZL3mulIL9ggml_type2ELb1EEvPFvfE", "mul<(ggml_type)2, true>"),
        ("_Z3runIZ4mainEUliE_EvT_", "run<main::'lambda'(int)>"),
        ("_Z3getIjESt4pairIT_S1_Ev", "get<unsigned int>"),
        ("plain_c", "plain_c"),
        ("f", "f"),
        ("_Zbroken", "_Zbroken"),
    ],
)
def test_names(symbol, name):
    assert identify(symbol) == name


PEAK_MEMORY = """
import sys, tracemalloc
from pathlib import Path
from tilewave.tools import files
from tilewave.tools.audit.logs import Log

Log(files.lines(Path(sys.argv[1])))  # imports what a first log needs
tracemalloc.start()
print(len(list(Log(files.lines(Path(sys.argv[2]))))), tracemalloc.get_traced_memory()[1])
"""


def test_memory_does_not_grow_with_the_log(tmp_path):
    def peak(copies):
        """In a process of its own, since tracemalloc counts every thread."""
        (tmp_path / "log").write_text((log("gfx908").read_text() + "\n".join(lines("gfx908")[:8]) + "\n") * copies)
        kernels, size = map(int, python("-c", PEAK_MEMORY, log("gfx908"), tmp_path / "log").stdout.split())
        assert kernels == 6
        return size

    # Each copy leaves a kernel unfinished, and both counts are past the most that are kept open.
    assert peak(4 * MAX_OPEN) < 1.2 * peak(2 * MAX_OPEN)


@pytest.mark.parametrize("target", TARGETS)
def test_the_gate(target, tmp_path):
    def audit(variant, *flags):
        return tilewave("audit", "--log", log(target, variant), "--target", target, *flags)

    saved = tmp_path / "baseline.json"
    assert audit("before").returncode == 1
    assert audit("before", "--save-baseline", saved).returncode == 0
    assert audit("after", "--baseline", saved).returncode == 0
    regressed = audit("regressed", "--baseline", saved)
    assert regressed.returncode == 1
    assert [name for name in NAMES if name in regressed.stdout] == ["rope_apply<float, 8>"]


def verdict(target, variant, baseline):
    result = tilewave("audit", "--log", log(target, variant), "--target", target, "--baseline", baseline, "--json")
    report = json.loads(result.stdout)
    assert result.returncode == bool(report["findings"])
    return [[item["name"] for item in report[key]] for key in ("findings", "unmatched")]


def test_version_1_baselines_open():
    assert verdict("gfx908", "after", SAVED) == verdict("sm_90", "after", SAVED) == [[], []]
    assert verdict("gfx1100", "after", SAVED) == [["attn_tile<400, true>"], []]


@pytest.mark.parametrize("figure", ["spills", "scratch_bytes"])
def test_one_more_than_the_baseline_fails(figure, tmp_path):
    saved = json.loads(SAVED.read_text())
    saved["kernels"][0][figure] -= 1
    (tmp_path / "b").write_text(json.dumps(saved))
    assert verdict("gfx908", "before", tmp_path / "b") == [["attn_tile<400, true>"], []]


def test_an_ignore_list_carries_over(tmp_path):
    (tmp_path / "b").write_text("# known\n'_Z9attn_tileILi400ELb1EEvPKfPffi',\n\n_Z4goneILi1EEvv\n", "utf-16")
    assert verdict("sm_80", "after", tmp_path / "b") == [[], ["gone<1>"]]
    assert verdict("gfx908", "regressed", tmp_path / "b") == [["rope_apply<float, 8>"], ["gone<1>"]]


def test_saving_keeps_reasons_and_other_targets(tmp_path):
    (tmp_path / "b").write_text(SAVED.read_text().replace('"reason": ""', '"reason": "a wide head"'))
    tilewave("audit", "--log", log("gfx908"), "--target", "gfx908", "--save-baseline", tmp_path / "b")
    entries = json.loads((tmp_path / "b").read_text())["kernels"]
    assert [(entry["target"], entry["spills"], entry["reason"]) for entry in entries] == [
        ("gfx908", 93, "a wide head"),
        ("gfx908", 67, ""),
        ("sm_90", 3168, "a wide head"),
    ]


@pytest.mark.parametrize(
    ("flag", "content", "words"),
    [
        ("--log", "[100%] Built target all\n", "-Rpass-analysis=kernel-resource-usage"),
        ("--log", "PK\x03\x04", "compressed"),
        ("--baseline", SAVED.read_text()[:99], "damaged"),
        ("--baseline", SAVED.read_text().replace('"version": 1', '"version": 2'), "version 2"),
        ("--baseline", SAVED.read_text().replace("93", '"93"'), "'spills'"),
        ("--baseline", "name\nsome words\n", "line 2"),
        ("--save-baseline", "my notes\n", "leaves it"),
        ("--save-baseline", "_Z1fv\n", "list of names"),
    ],
    ids=lambda value: value[:16],
)
def test_bad_files_get_one_line_and_stay_whole(flag, content, words, tmp_path):
    (tmp_path / "file").write_text(content)
    result = tilewave("audit", "--log", log("sm_80"), flag, tmp_path / "file")
    assert (result.returncode, result.stderr.count("\n"), words in result.stderr) == (2, 1, True), result.stderr
    assert (tmp_path / "file").read_text() == content


def test_a_log_that_is_cut_off_does_not_pass():
    result = tilewave("audit", "--log", "-", stdin="\n".join(lines("gfx908")[:8]))
    assert (result.returncode, "cut off" in result.stdout) == (1, True)


def test_annotations():
    text = log("gfx908", "before").read_text().replace("src/", "/ci/50%,a/")
    result = tilewave("audit", "--log", "-", stdin=text, GITHUB_ACTIONS="true", GITHUB_WORKSPACE="/ci")
    assert result.stdout.splitlines()[-1] == (
        "::error file=50%25%2Ca/kernels.h,line=29,col=1,title=tilewave audit"
        "::attn_tile<400, true> on unknown: spills 93 vector registers"
    )


def test_logs_need_no_pytorch():
    code = "import sys; sys.modules['torch'] = None; from tilewave.cli import main; main()"
    assert "6 kernels audited" in python("-c", code, "audit", "--log", log("sm_80")).stdout


def test_a_function_that_comes_before_its_targets_name():
    lines = []
    for target, spills in (("sm_80", 0), ("sm_90", 384)):
        lines += ["ptxas info    : 0 bytes gmem", "ptxas info    : Function properties for _Z3mixPf"]
        lines += [f"    8 bytes stack frame, {spills} bytes spill stores, 0 bytes spill loads"]
        lines += [f"ptxas info    : Compiling entry function '_Z4stepPf' for '{target}'"]
    assert {kernel.target: kernel.spills for kernel in Log(lines) if kernel.name == "mix"} == {"sm_80": 0, "sm_90": 384}


def test_the_hash_of_a_path_is_no_part_of_a_name():
    assert identify("_ZN33_INTERNAL_9c01d4ab_4_k_cu__Z2goPf3mixEPVf") == "mix"
    assert identify("__nv_static_25__9c01d4ab_4_k_cu_1a2b3c4d__Z4stepPf") == "step"


@pytest.mark.parametrize(("most", "failed"), [(256, 2), (340, 1), (348, 0)])
def test_a_limit_on_registers_plus_spills(most, failed):
    (log,) = LOGS.glob("*gfx908*regressed*")
    result = tilewave("audit", "--log", log, "--max-registers", most)
    assert (result.returncode, result.stdout.count("FAIL")) == (int(failed > 0), failed)
