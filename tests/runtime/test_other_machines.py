"""Machines that lack something. Each is imitated here."""

import shutil
import sys

import pytest
import torch
from support import python

from tilewave import checkpoints
from tilewave import target as targets
from tilewave.loading.blueprint import Blueprint
from tilewave.loading.options import LoadOptions
from tilewave.runtime import arguments, backends, memory

GPU = torch.device("cuda", 0)
WITH_NO_LAUNCHER = """
import triton
from triton.backends.nvidia import driver
from tilewave.errors import UnsupportedError
from tilewave.runtime.compat import compiler

driver.libcuda_dirs = lambda: []
driver.CudaDriver.is_active = staticmethod(lambda: True)
try:
    compiler.begin_builds([], None, 0)
except UnsupportedError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("compiler", "cause"), [(None, "no such compiler"), ("absent", "no such compiler"), ("false", "failed")]
)
def test_with_no_c_compiler(compiler, cause, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("CC", raising=False)
    named = {"CC": shutil.which(compiler) or compiler} if compiler else {}
    result = python("-c", WITH_NO_LAUNCHER, PATH=str(tmp_path), TRITON_CACHE_DIR=str(tmp_path), **named)
    (line,) = (result.stdout + result.stderr).splitlines()
    assert cause in line
    assert "apt install gcc python3-dev" in line


@pytest.mark.parametrize(
    ("free", "named", "path"),
    [(2**32, None, ("cuda", "values")), (2**29, None, ("cpu", "file")), (2**29, "cuda", ("cuda", "planes"))],
)
@pytest.mark.filterwarnings("ignore:the model runs on the CPU")
def test_a_gpu_without_kernels_does_not_unpack_for_every_token_unless_it_is_named(free, named, path, monkeypatch):
    monkeypatch.setattr(arguments, "device", lambda name: torch.device("cpu") if name == "cpu" else GPU)
    monkeypatch.setattr(targets, "installed", lambda index: None)
    monkeypatch.setattr(targets, "architecture", lambda index: "sm_75")
    monkeypatch.setattr(memory, "available", lambda device: free)
    options = LoadOptions(device=named, dtype="float16")
    blueprint = Blueprint.of(checkpoints.find("random:qwen2-0.5b:Q4_0"), options)
    assert (blueprint.device.type, blueprint.layout) == path


def test_another_accelerator_is_found_and_called_untried(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("meta"))
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda device: (5, 8))
    with pytest.warns(UserWarning, match="untried on meta devices"):
        assert arguments.device(None).type == "meta"
    assert memory.available(torch.device("xpu")) == 5


def test_on_windows_the_reason_is_given(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert backends.kernel_target("triton", GPU, None, forced=False) == "the kernels need Linux"
