"""With a GPU the kernels are compiled for it. Without one they run in Triton's interpreter."""

import gc
import importlib.util
import os
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
gc.set_threshold(50_000)  # the interpreter makes millions of small objects, and few cycles

ON_HOPPER = torch.cuda.is_available() and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)
DEFAULT = "hopper" if ON_HOPPER else "" if torch.cuda.is_available() else "cpu"

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("hub") and os.environ.get("HF_HUB_OFFLINE") == "1":
        pytest.skip("needs Hugging Face")


@pytest.fixture(scope="session", params=["torch", "triton", *[None] * bool(DEFAULT)], ids=lambda name: name or DEFAULT)
def backend(request):
    """Also None, where that means the `hopper` or the `cpu` back end for the calls that it serves."""
    if request.param == "triton" and not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not installed")
    return request.param


@pytest.fixture(scope="session")
def smollm():
    """The folder of a real model. Where Hugging Face is out of reach, TILEWAVE_TEST_MODEL names a copy."""
    if "TILEWAVE_TEST_MODEL" in os.environ:
        return Path(os.environ["TILEWAVE_TEST_MODEL"]).resolve()
    if os.environ.get("HF_HUB_OFFLINE") == "1":
        pytest.skip("needs Hugging Face")
    # File by file, as transformers fetches: a mirror may hold the files of main, but not the listing of its commit.
    files = "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"
    (folder,) = {Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", file)).parent for file in files}
    return folder
