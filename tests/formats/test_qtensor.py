"""Formats against ggml's own bytes and values."""

import pytest
import torch
from support import DEVICE, ints, randn, vector_arrays, vector_cases

import tilewave as tw
from tilewave.formats import qtensor
from tilewave.formats.table import CACHE_FORMATS, FORMATS
from tilewave.ops.case import nmse

CASES = {case["type"]: case for case in vector_cases("quant")}


def vector(format):
    arrays = vector_arrays(CASES[format])
    return arrays, tw.QTensor.from_ggml(arrays["raw"], format.upper(), arrays["out"].shape)


@pytest.mark.parametrize("format", CASES)
def test_decoding_and_the_way_back(format, monkeypatch):
    monkeypatch.setattr(qtensor, "_AT_ONCE", 1280)
    arrays, tensor = vector(format)
    assert (tensor.format, tensor.shape, tensor.device) == (format, arrays["out"].shape, DEVICE)
    assert torch.equal(tensor.dequantize(), arrays["out"])
    assert torch.equal(tensor.to_ggml(), arrays["raw"])
    assert tensor.nbytes <= 1.2 * arrays["raw"].numel()


@pytest.mark.parametrize("format", FORMATS.values(), ids=lambda format: format.name)
def test_any_bytes_come_back(format):
    raw = torch.randint(256, (3, 2, 2 * format.size), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    assert torch.equal(tw.QTensor.from_ggml(raw.numpy(), format.name, (3, 2, 2 * format.block)).to_ggml(), raw)


def test_geometry_is_ggmls():
    gguf = pytest.importorskip("gguf")
    ours = {format.ggml_id: format for format in FORMATS.values()}
    for kind in gguf.quants._type_traits:
        assert (ours[kind].name.upper(), ours[kind].block, ours[kind].size) == (kind.name, *gguf.GGML_QUANT_SIZES[kind])


@pytest.mark.parametrize("format", CACHE_FORMATS)
def test_encoding(format, backend):
    arrays, _ = vector(format)
    assert torch.equal(tw.quantize(arrays["x"], format).to_ggml(), arrays["raw"])
    k = arrays["x"].view(12, -1, 128)
    caches = [tw.QTensor.zeros((3, 4, *k.shape[1:]), format, device=DEVICE) for _ in "kv"]
    tw.write_kv(k, k, *caches, ints(*range(12)), backend=backend)
    for cache in caches:
        assert torch.equal(cache.to_ggml().view(12, -1), arrays["raw"])


@pytest.mark.parametrize("format", ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1"])
def test_many_ties_encode_as_the_gguf_package_does(format, backend):
    gguf = pytest.importorskip("gguf")
    x = (randn(16, 2, 256, dtype=torch.float32) * 8).round().add(0.0) / 3
    cache = tw.QTensor.zeros((1, 16, 2, 256), format, device=DEVICE)
    tw.write_kv(x, None, cache, None, ints(*range(16)), backend=backend)
    want = gguf.quantize(x.cpu().numpy(), gguf.GGMLQuantizationType[format.upper()])
    assert torch.equal(cache.to_ggml()[0].cpu(), torch.from_numpy(want))


@pytest.mark.filterwarnings("ignore:linear runs on the slower")
@pytest.mark.parametrize("format", CASES)
def test_linear(format, backend):
    arrays, weight = vector(format)
    weight, want = weight[:8], arrays["out"][:8].double()
    if backend == "triton" and format in ("f32", "f16", "bf16"):
        with pytest.raises(tw.TilewaveError, match="no fused kernel"):
            tw.linear(randn(1, weight.shape[1]), weight, backend=backend)
        return
    for rows, limit in ((1, 2e-4), (2, 1e-6), (7, 1e-6), (13, 1e-6), (30, 1e-6), (50, 1e-6), (100, 1e-6), (300, 1e-6))[
        : None if DEVICE.type == "cuda" else 4
    ]:
        x = randn(rows, 1, weight.shape[1])
        sizes = want.norm(dim=1)  # one row is far larger, and would leave a single sample to judge by
        assert nmse(tw.linear(x, weight, backend=backend) / sizes, x.double() @ want.T / sizes) < limit


def test_pages_and_channels():
    cache = tw.quantize(randn(6, 4, 2, 96), "q5_1")
    values = cache.dequantize()
    for index in (2, [4, 0], ints(1, 3), (slice(1, 3), 0), (..., slice(32, 96)), (1, 2, 0, slice(64)), (None, ...)):
        assert torch.equal(cache[index].dequantize(), values[index])
    cache[[0, 5]] = cache[[5, 0]]
    cache[1:3] = cache[2:4].to("cpu")
    cache[..., :32][4] = cache[3, ..., 64:]
    values = values[[5, 2, 3, 3, 4, 0]]
    values[4, ..., :32] = values[3, ..., 64:]
    assert torch.equal(cache.dequantize(), values)


def test_empty_and_zero():
    assert tw.quantize(randn(0, 64), "q4_0").to_ggml().shape == (0, 36)
    assert not tw.QTensor.zeros((2, 64), "q4_0").dequantize().any()
    assert tw.linear(randn(2, 0, 64), tw.quantize(randn(5, 64), "q4_0")).shape == (2, 0, 5)


def test_a_nan_is_not_rounded_away(backend):
    x = randn(2, 64)
    x[1, 40] = torch.nan
    assert tw.linear(x, tw.quantize(randn(5, 64), "q4_0"), backend=backend).isnan().all(1).tolist() == [False, True]


WEIGHT = tw.QTensor.zeros((4, 64), "q8_0", device=DEVICE)
K_QUANT = tw.QTensor.zeros((1, 1, 1, 256), "q4_K", device=DEVICE)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: tw.quantize(randn(2, 40), "q8_0"), "multiple of 32"),
        (lambda: tw.quantize(randn(2, 256), "q4_K"), "format is 'q4_K'"),
        (lambda: tw.quantize(ints(1), "q8_0"), "floating-point"),
        (lambda: tw.QTensor.from_ggml(b"abc", "q8_0", (1, 32)), "3 bytes"),
        (lambda: tw.QTensor.from_ggml(randn(34), "q8_0", (1, 32)), "uint8"),
        (lambda: tw.QTensor.zeros((-1, 32), "q8_0"), "shape"),
        (lambda: WEIGHT[..., :40], "whole blocks"),
        (lambda: WEIGHT[0, 3], "whole blocks"),
        (lambda: WEIGHT.__setitem__(0, randn(64)), "QTensor"),
        (lambda: WEIGHT.__setitem__(slice(3), WEIGHT[:2]), "does not fit"),
        (lambda: tw.linear(randn(2, 32), WEIGHT), "weight has shape"),
        (lambda: tw.linear(randn(99, 32), WEIGHT), "weight has shape"),
        (lambda: tw.linear(randn(99, 64), randn(4, 64)), "QTensor"),
        (lambda: tw.linear(randn(99, 64), WEIGHT, randn(5)), "bias"),
        (lambda: tw.attention(randn(1, 1, 1, 256), K_QUANT, K_QUANT), "k has format q4_K"),
        (lambda: tw.attention(K_QUANT, K_QUANT, K_QUANT), "q is a QTensor"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(tw.TilewaveError, match=words):
        call()
