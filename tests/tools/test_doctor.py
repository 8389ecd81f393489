"""The doctor on made-up machines: trees like Linux's, and facts like PyTorch's."""

import json
from dataclasses import replace

import pytest
import torch
from support import tilewave

from tilewave.tools.doctor import rocm, system
from tilewave.tools.doctor.facts import Facts
from tilewave.tools.doctor.problems import GIB, diagnose

NODES = "sys/class/kfd/kfd/topology/nodes"
ROCM_TORCH = {"version": "2.11.0+rocm7.1", "hip": "7.1", "cuda": None, "built_for": ["gfx1100", "gfx1151"], "gpus": []}
CPU_TORCH = ROCM_TORCH | {"hip": None, "built_for": []}


def tree(root, files):
    for name, content in files.items():
        if content is not None:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(str(content))
    return root


def strix_halo(root, files=(), **changes):
    machine = {
        f"{NODES}/0/properties": "cpu_cores_count 32\ngfx_target_version 0\n",
        f"{NODES}/1/properties": "simd_count 80\ngfx_target_version 110501\ndrm_render_minor 128\n",
        "sys/class/drm/renderD128/device/mem_info_vram_total": GIB // 2,
        "sys/class/drm/renderD128/device/mem_info_gtt_total": 110 * GIB,
        "proc/meminfo": f"MemTotal:       {125 * 2**20} kB\n",
        "dev/kfd": "",
        "dev/dri/renderD128": "",
    }
    facts = Facts(
        cards=system.cards(tree(root, machine | dict(files))),
        torch=ROCM_TORCH | {"gpus": [{"architecture": "gfx1151"}]},
        triton={"version": "3.6.0"},
        triton_packages={"triton-rocm": "3.6.0"},
        triton_wanted=("triton-rocm", "3.6.0"),
    )
    return replace(facts, **changes)


def node(version):
    return {f"{NODES}/1/properties": f"gfx_target_version {version}\ndrm_render_minor 128\n"}


GTT, VRAM = (f"sys/class/drm/renderD128/device/mem_info_{pool}_total" for pool in ("gtt", "vram"))
HEALTHY = {
    "as it should be": ({}, {}),
    "an override that names the real chip": ({}, {"environment": {"HSA_OVERRIDE_GFX_VERSION": "11.5.1"}}),
    "memory set aside in the firmware": ({VRAM: 96 * GIB, GTT: 15 * GIB, "proc/meminfo": "MemTotal: 32000000 kB"}, {}),
    "a desktop processor's small GPU": (node(100306) | {"dev/kfd": None}, {"torch": CPU_TORCH}),
    "a card with its own memory": (node(110000) | {GTT: 62 * GIB}, {}),
    "no GPU and no Triton": (node(0), {"torch": CPU_TORCH, "triton": {"error": "no module", "absent": True}}),
}
NVIDIA = node(0) | {"proc/driver/nvidia/gpus/0/information": "Model: \t RTX 4090\n", "dev/nvidiactl": ""}
CUDA_TORCH = CPU_TORCH | {"cuda": "12.6", "built_for": ["sm_80", "sm_86", "sm_90"]}
HEALTHY["code for an older minor version"] = (NVIDIA, {"torch": CUDA_TORCH | {"gpus": [{"architecture": "sm_89"}]}})
SICK = [
    ({}, {"torch": CPU_TORCH}, "CPU build", "ROCm build"),
    (NVIDIA, {"torch": CPU_TORCH}, "RTX 4090", "CUDA build"),
    ({}, {"torch": CUDA_TORCH}, "CUDA build", "ROCm build"),
    ({"dev/kfd": None}, {"torch": ROCM_TORCH}, "/dev/kfd", "usermod"),
    ({}, {"torch": ROCM_TORCH, "environment": {"HIP_VISIBLE_DEVICES": ""}}, "no GPU", "unset HIP_VISIBLE_DEVICES"),
    ({}, {"torch": ROCM_TORCH}, "does not see gfx1151", "driver"),
    (node(120001), {"torch": ROCM_TORCH | {"gpus": [{"architecture": "gfx1201"}]}}, "no code for gfx1201", "gfx1201"),
    (NVIDIA, {"torch": CUDA_TORCH | {"gpus": [{"architecture": "sm_120"}]}}, "no code for sm_120", "sm_120"),
    ({}, {"environment": {"HSA_OVERRIDE_GFX_VERSION": "11.0.0"}}, "gfx1151 pass for gfx1100", "unset HSA_OVERRIDE"),
    (node(90010), {"environment": {"HSA_OVERRIDE_GFX_VERSION": "9.0.8"}}, "gfx90a pass for gfx908", "unset"),
    ({}, {"triton": {"version": "3.8.0"}}, "does not match", "triton-rocm==3.6.0"),
    ({}, {"triton": {"version": "3.2.0"}}, "too old", "triton-rocm==3.6.0"),
    ({}, {"triton": {"error": "no module", "absent": True}}, "Triton cannot", "triton-rocm==3.6.0"),
    ({}, {"triton_packages": {"triton": "3.6", "triton-rocm": "3.6"}}, "overwrite", "uninstall triton triton-rocm"),
    ({}, {"environment": {"TRITON_INTERPRET": "1"}}, "slowly", "unset TRITON_INTERPRET"),
    ({GTT: 125 * GIB // 2}, {}, "62 of 126 GiB", f" ttm.pages_limit={109 * 2**18}"),
    ({GTT: 60 * GIB, "sys/module/amdttm/uevent": ""}, {}, "60 of 126 GiB", "amdttm.pages_limit="),
    ({}, {"tiles": {"path": "tiles.json", "error": "it holds no tiles"}}, "tiles.json is ignored", "tilewave tune"),
    ({}, {"ops": [{"name": "rope", "status": "FAIL", "reason": "no C compiler", "kernels": []}]}, "rope", "compiler"),
]


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_machines(name, tmp_path):
    files, changes = HEALTHY[name]
    assert diagnose(strix_halo(tmp_path, files, **changes)) == []


@pytest.mark.parametrize(("files", "changes", "problem", "fix"), SICK, ids=[row[2] for row in SICK])
def test_each_problem_comes_with_its_fix(files, changes, problem, fix, tmp_path):
    (found,) = diagnose(strix_halo(tmp_path, files, **changes))
    assert problem in found.problem
    assert fix in found.fix


def test_the_newest_rocm_is_found_with_its_flags(tmp_path):
    header = "opt/rocm-6.10.1/include/rocwmma/rocwmma.hpp"
    tree(tmp_path, {"opt/rocm-6.4.3/.info/version": "6.4.3-9", "opt/rocm-6.10.1/.info/version": "6.10.1-2", header: ""})
    current = rocm.find(tmp_path, {}, [], ["gfx1151"], tmp_path)
    assert (current.llama_cpp_build.endswith("-DGGML_HIP=ON -DGPU_TARGETS=gfx1151"), current.notes) == (True, [])

    older = tree(tmp_path, {"ggml/CMakeLists.txt": 'option(GGML_HIP_ROCWMMA_FATTN "" OFF)'})
    found = rocm.find(tmp_path, {}, [], ["gfx1151", "gfx1201"], older)
    assert (found.path, found.version, found.rocwmma_header) == ("/opt/rocm-6.10.1", "6.10.1", f"/{header}")
    for flag in ("'-DGPU_TARGETS=gfx1151;gfx1201'", "-DGGML_HIP_ROCWMMA_FATTN=ON", "HIP_DISABLE_WARP_SYNC_BUILTINS"):
        assert flag in found.llama_cpp_build
    assert "ROCWMMA" not in rocm.find(tmp_path, {}, [], ["gfx1030"], older).llama_cpp_build

    named = rocm.find(tmp_path, {"ROCM_PATH": "/opt/rocm-6.4.3"}, [], ["gfx1151"], older)
    assert (named.version, named.rocwmma_header) == ("6.4.3", None)
    assert named.llama_cpp_build.endswith("-DGGML_HIP=ON -DGPU_TARGETS=gfx1151")
    assert "rocwmma-dev" in named.notes[0]


@pytest.mark.parametrize("home", ["usr", "venv/site/_rocm_sdk_devel"])
def test_rocm_from_a_distribution_or_a_wheel(home, tmp_path):
    assert rocm.find(tree(tmp_path, {"usr/bin/gcc": ""}), {}, ["/venv/site"], []) is None
    tree(tmp_path, {f"{home}/include/hip/hip_version.h": "#define HIP_VERSION_MAJOR 5\n#define HIP_VERSION_MINOR 2\n"})
    found = rocm.find(tmp_path, {}, ["/venv/site"], [])
    assert (found.path, found.version) == (f"/{home}", "5.2")


def test_this_machine():
    result = tilewave("doctor", "--json", HSA_ENABLE_SDMA="0", TRITON_API_TOKEN="private")
    report = json.loads(result.stdout)
    assert (result.returncode, report["problems"], "private" in result.stdout) == (0, [], False)
    assert (report["torch"]["version"], report["environment"]["HSA_ENABLE_SDMA"]) == (torch.__version__, "0")
    assert [op["status"] for op in report["ops"]] == ["OK"] * 14
    assert [timing["name"] for timing in report["timings"] if timing["us"] > 0] == ["prefill", "decode"]
    assert any(kernel["matrix_instruction"] for kernel in report["ops"][0]["kernels"]) == torch.cuda.is_available()


@pytest.mark.parametrize(
    ("module", "source", "words"),
    [
        ("torch", "raise OSError('libamdhip64.so is missing')", "PyTorch cannot be imported (OSError: libamdhip64"),
        ("torch", "import os; os._exit(139)", "status 139 while importing PyTorch"),
        ("triton", "raise ImportError('undefined symbol')", "Triton cannot be imported (ImportError: undefined"),
    ],
)
def test_a_broken_install_is_still_reported(module, source, words, tmp_path):
    result = tilewave("doctor", PYTHONPATH=str(tree(tmp_path, {f"{module}/__init__.py": source})))
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert words in result.stdout
