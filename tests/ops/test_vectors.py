"""ggml's own outputs."""

import pytest
import torch
from support import DEVICE, vector_arrays, vector_cases

import tilewave as tw
from tilewave.ops.case import nmse

MODES = {0: "normal", 2: "neox", 8: "mrope", 24: "vision", 40: "imrope"}
LIMITS = {torch.float16: 1e-6, torch.bfloat16: 1e-4, torch.float32: 1e-10}


@pytest.mark.parametrize("case", vector_cases("rope"), ids=lambda case: case["id"])
def test_rope(case, backend):
    arrays = vector_arrays(case)
    spec = tw.Rope(
        case["n_dims"],
        mode=MODES[case["mode"]],
        base=case["freq_base"],
        original_context=case["n_ctx_orig"],
        freq_factors=arrays.get("freq_factors"),
        **{key: case[key] for key in ("freq_scale", "ext_factor", "attn_factor", "beta_fast", "beta_slow", "sections")},
    )
    assert nmse(tw.rope(arrays["x"], arrays["pos"], spec, backend=backend), arrays["out"]) <= case["max_nmse"]


def ggml_slopes(heads, max_bias):
    whole = 1 << (heads.bit_length() - 1)
    steps = [head + 1 if head < whole else head - whole + 0.5 for head in range(heads)]
    return torch.tensor([2 ** (-max_bias * step / whole) for step in steps], device=DEVICE)


def stored(case, arrays, name, dtype):
    if case[f"{name}_type"] == "f16":
        return arrays[name].to(dtype)[None]
    return tw.QTensor.from_ggml(arrays[name], case[f"{name}_type"], (1, *arrays[name].shape[:2], case[f"{name}_dim"]))


@pytest.mark.parametrize("dtype", LIMITS, ids=str)
@pytest.mark.parametrize("case", vector_cases("attention"), ids=lambda case: case["id"])
def test_attention(case, dtype, backend):
    arrays, slopes = vector_arrays(case), ggml_slopes(case["q_heads"], case["max_bias"])
    q, k, v = arrays["q"].to(dtype)[None], stored(case, arrays, "k", dtype), stored(case, arrays, "v", dtype)
    limit = 2e-6 if dtype == torch.float16 and "q" in case["k_type"] + case["v_type"] else LIMITS[dtype]
    if case["v_from_k"]:
        v = k[..., : case["v_dim"]]
    options = {"scale": case["scale"], "softcap": case["softcap"], "sinks": arrays.get("sinks")}
    if case["mask"] in ("random", "empty_row"):
        options["mask"] = slopes[:, None, None] * arrays["mask"]
    elif case["mask"] != "none":
        options |= {"causal": True, "window": ((case["window"] or 0) - 1, 0)}
        options["alibi_slopes"] = slopes if case["mask"] == "alibi" else None
    assert nmse(tw.attention(q, k, v, **options, backend=backend)[0], arrays["out_f32"]) <= limit


@pytest.mark.parametrize("case", vector_cases("recurrences"), ids=lambda case: case["id"])
def test_recurrence(case, backend):
    function, names, options = {
        "gated_linear_attn": (tw.gated_linear_attention, "qkvg", {"scale": case["scale"]}),
        "rwkv_wkv6": (tw.rwkv6, "rkvwu", {}),
        "rwkv_wkv7": (tw.rwkv7, "rwkvab", {}),
    }[case["op"]]
    arrays = vector_arrays(case)
    out, state = function(*map(arrays.get, names), arrays["state"], **options, backend=backend)
    assert nmse(out, arrays["out"]) <= case["max_nmse"]
    assert nmse(state, arrays["state_out"]) <= case["max_nmse"]
