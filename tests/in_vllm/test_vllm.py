"""The real vLLM engine on the CPU. It needs an environment of its own, which `.ci/vllm` makes."""

import importlib.util
import json
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from support import python
from tiny import SMALL, random_model

from tilewave.ops.attention import reference
from tilewave.ops.case import nmse

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

HERE = Path(__file__).parent
ON_A_CPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",  # for vLLM's own kernels
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}
SOURCE = random.Random(0)
START = SOURCE.choices(range(97), k=40)
PROMPTS = [[5], SOURCE.choices(range(97), k=19), [*START, 1, 2], [*START, 3]]
MODELS = {
    "llama": SMALL | {"head_dim": 32},
    "gemma2": SMALL | {"head_dim": 32, "sliding_window": 24, "attn_logit_softcapping": 0.3},
    "bloom": {"vocab_size": 97, "hidden_size": 128, "n_layer": 2, "n_head": 4},  # which has ALiBi
}


@pytest.mark.parametrize(("kind", "ranks"), [("llama", 1), ("llama", 2), ("gemma2", 1), ("bloom", 1)])
def test_greedy_tokens_equal_those_of_transformers(kind, ranks, tmp_path):
    model = random_model(tmp_path, transformers.AutoConfig.for_model(kind, **MODELS[kind]))
    plugin = tmp_path / "cpu_plugin-0.dist-info"
    plugin.mkdir()
    (plugin / "METADATA").write_text("Name: cpu_plugin\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text("[vllm.platform_plugins]\nobedient_cpu = cpu_plugin:platform\n")
    given = json.dumps([{"model": str(tmp_path), "dtype": "float32", "tensor_parallel_size": ranks}, PROMPTS])
    result = python(HERE / "greedy.py", tmp_path / "out", stdin=given, PYTHONPATH=f"{tmp_path}:{HERE}", **ON_A_CPU)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]

    report = json.loads((tmp_path / "out").read_text())
    assert (report["classes"], report["cached"]) == ([["TilewaveImpl"]] * ranks, 32)
    for prompt, got in zip(PROMPTS, report["tokens"], strict=True):
        assert got == model(torch.tensor([prompt + got[:-1]])).logits[0, -8:].argmax(1).tolist()


def test_sinks_and_an_fp8_cache():
    from tilewave.adapters.vllm.backend import Metadata, TilewaveImpl

    torch.manual_seed(0)
    (q, k, v), sinks = torch.randn(3, 20, 2, 32), torch.randn(2)
    layer = SimpleNamespace(_k_scale=torch.tensor(0.01), _v_scale=torch.tensor(0.02))
    cache, slots = torch.zeros(3, 2, 16, 64, dtype=torch.uint8), torch.arange(16, 36)
    attention = TilewaveImpl(2, 32, 32**-0.5, kv_cache_dtype="fp8", sinks=sinks)
    attention.do_kv_cache_update(layer, k, v, cache, slots)
    step = Metadata(20, 20, torch.tensor([0, 20]), torch.tensor([20]), torch.tensor([[1, 2]]), slots)
    got = attention.forward(layer, q, k, v, cache, step, torch.empty_like(q))
    stored = ((own / scale).to(torch.float8_e4m3fn).float() * scale for own, scale in ((k, 0.01), (v, 0.02)))
    assert nmse(got, reference.attend(q, *stored, causal=True, sinks=sinks)[0]) < 1e-10


def test_what_it_lacks_is_declared():
    from tilewave.adapters.vllm.backend import TilewaveBackend

    usual = {"head_size": 128, "dtype": torch.bfloat16, "kv_cache_dtype": "fp8", "block_size": 16, "has_sink": True}
    usual |= dict.fromkeys(["use_mla", "use_sparse", "use_mm_prefix", "use_per_head_quant_scales"], False)
    usual |= {"device_capability": None, "attn_type": "decoder", "has_sliding_window": True}
    changes = [{}, {"head_size": 100}, {"kv_cache_dtype": "fp8_e5m2"}, {"use_mla": True}, {"attn_type": "encoder"}]
    assert [len(TilewaveBackend.validate_configuration(**usual | change)) for change in changes] == [0, 1, 1, 1, 1]


def test_it_loads_nothing_unless_it_is_chosen():
    code = """import sys, vllm.plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum
vllm.plugins.load_general_plugins()
print(AttentionBackendEnum.TILEWAVE.name, AttentionBackendEnum.CUSTOM.is_overridden(), "tilewave.ops" in sys.modules)"""
    assert python("-c", code, **ON_A_CPU).stdout.splitlines()[-1] == "TILEWAVE False False"
