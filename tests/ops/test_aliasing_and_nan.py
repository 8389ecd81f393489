"""Tensors that overlap, NaN, and state that must not outlive a call."""

import numpy as np
import pytest
import torch
from support import DEVICE, randn

import tilewave as tw
from tilewave.formats.table import CACHE_FORMATS
from tilewave.runtime import dispatch


def floats(*shape):
    return randn(*shape, dtype=torch.float32)


@pytest.mark.parametrize("name", "qkv")
def test_attention_into_one_of_its_inputs(name, backend):
    tensors = dict(zip("qkv", floats(3, 1, 150, 1, 144), strict=True))
    options = {"causal": True, "return_lse": True, "backend": backend}
    want = tw.attention(**tensors, **options)[0]
    torch.testing.assert_close(tw.attention(**tensors, **options, out=tensors[name])[0], want)


@pytest.mark.parametrize(("source", "result"), [(slice(0, -1), slice(1, None)), (slice(1, None), slice(0, -1))])
def test_results_one_row_from_their_inputs(source, result, backend):
    x, positions = floats(201, 2, 16), torch.arange(200, device=DEVICE)
    want = tw.rope(x[source], positions, tw.Rope(8))
    torch.testing.assert_close(tw.rope(x[source], positions, tw.Rope(8), out=x[result], backend=backend), want)

    inputs, states = floats(4, 3, 2, 2, 16).sigmoid(), floats(4, 2, 16, 16)
    want = tw.gated_linear_attention(*inputs, states[source])
    got = tw.gated_linear_attention(*inputs, states[source], state_out=states[result], backend=backend)
    torch.testing.assert_close(got, want)

    rows, slots = floats(32, 2, 16), torch.arange(32, device=DEVICE)
    want = rows[source].clone()
    tw.write_kv(rows[source], None, rows.view(4, 8, 2, 16), None, slots[result], backend=backend)
    assert torch.equal(rows[result], want)


@pytest.mark.parametrize("format", [name for name in CACHE_FORMATS if name.startswith("q")])
def test_a_nan_spoils_its_own_block_of_a_cache(format, backend):
    k, cache = floats(1, 1, 64), tw.QTensor.zeros((1, 1, 1, 64), format, device=DEVICE)
    k[0, 0, 35] = torch.nan
    tw.write_kv(k, None, cache, None, torch.tensor([0], device=DEVICE), backend=backend)
    assert cache.dequantize().isnan().flatten().tolist() == [False] * 32 + [True] * 32


@pytest.mark.parametrize("keys", [1, 4, 17, 40])
@pytest.mark.parametrize("causal", [False, True])
def test_a_nan_spoils_its_own_query(keys, causal, backend):
    q, k, v = randn(3, 1, keys, 2, 16)
    q[0, -1, 1, 5] = torch.nan
    want = q.isnan().any(3, keepdim=True).expand_as(q)
    assert torch.equal(tw.attention(q, k, v, causal=causal, backend=backend).isnan(), want)
    assert torch.equal(tw.attention(q[:, -1:], k, v, causal=causal, backend=backend).isnan(), want[:, -1:])


def test_a_flag_that_is_a_tensor_may_change():
    (q, k, v), causal = floats(3, 1, 6, 2, 16), torch.tensor(True)
    for value in (True, False):
        assert torch.equal(tw.attention(q, k, v, causal=causal.fill_(value)), tw.attention(q, k, v, causal=value))


def test_pytorchs_precision_still_follows_its_general_setting(monkeypatch):
    q = floats(1, 4, 1, 16).cpu()
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    tw.attention(q, q, q, return_lse=True)
    assert torch.backends.mkldnn.matmul.fp32_precision == "tf32"
    torch.backends.fp32_precision = "ieee"
    assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"


def test_a_qtensor_under_a_numpy_mask():
    tensor, index = tw.quantize(floats(3, 4, 2, 64), "q8_0"), (np.eye(3, 4, dtype=bool), slice(None), slice(32, 64))
    assert torch.equal(tensor[index].dequantize(), tensor.dequantize()[index])


def test_a_call_that_was_checked_is_not_planned_again(monkeypatch):
    q = floats(1, 5, 3, 24)
    dispatch.check_call(tw.attention, q, q, q)
    monkeypatch.setattr(dispatch.Op, "_choose", lambda *_: pytest.fail("it was planned"))
    dispatch.check_call(tw.attention, q + 1, q, q)
    with pytest.raises(tw.TilewaveError, match="k has shape"):
        dispatch.check_call(tw.attention, q, q[0], q)
