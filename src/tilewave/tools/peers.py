"""Other libraries' kernels on a benchmark case. Each peer returns a call to time, with any planning already done."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import distributions
from importlib.util import find_spec
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from tilewave.ops.attention.cases import AttentionCase
from tilewave.ops.case import Trial
from tilewave.runtime.launch import ceil_div
from tilewave.runtime.tensor_spec import type_name

Call = Callable[[], Tensor]

_FLASHINFER_WORKSPACE = 2**30


def available(case: AttentionCase, trial: Trial, device: torch.device) -> dict[str, Callable[[], Call]]:
    """The installed peers that take this kind of case, each as a function that sets it up."""
    peers: dict[str, Callable[[], Call]] = {}
    if case.layout == "dense":
        kernels = {"flash": SDPBackend.FLASH_ATTENTION}
        if device.type == "cuda":
            kernels |= {"cuDNN": SDPBackend.CUDNN_ATTENTION, "efficient": SDPBackend.EFFICIENT_ATTENTION}
        peers |= {f"PyTorch SDPA {name}": partial(_sdpa, kernel, case, trial) for name, kernel in kernels.items()}
    if device.type != "cuda" or any(case.formats):
        return peers
    if find_spec("flashinfer"):
        peers |= {f"FlashInfer {name}": partial(_flashinfer, name, case, trial) for name in ("fa2", "fa3")}
    if not case.latent and any(distributions(name="flash-attn-4")):
        peers["FlashAttention-4"] = partial(_flash_attention_4, case, trial)
    return peers


def _sdpa(kernel: SDPBackend, case: AttentionCase, trial: Trial) -> Call:
    q, k, v = (tensor.transpose(1, 2) for tensor in trial.args)
    if kernel == SDPBackend.EFFICIENT_ATTENTION:  # which has no GQA; the copy is not timed
        k, v = (tensor.repeat_interleave(case.heads // case.kv_heads, 1) for tensor in (k, v))
    queries, keys = case.lengths[0]
    mask = causal_lower_right(queries, keys) if 1 < queries < keys else None

    def call() -> Tensor:
        with sdpa_kernel(kernel):
            out = scaled_dot_product_attention(q, k, v, mask, is_causal=queries == keys, enable_gqa=True)
        return out.transpose(1, 2)

    return call


def _flashinfer(kernels: str, case: AttentionCase, trial: Trial) -> Call:
    import flashinfer

    q, k, v = trial.args[:3]
    integers = partial(torch.tensor, dtype=torch.int32, device=q.device)
    q_lens, k_lens = zip(*case.lengths, strict=True)
    q_offsets, causal = integers([0, *accumulate(q_lens)]), max(q_lens) > 1
    workspace = torch.zeros(_FLASHINFER_WORKSPACE, dtype=torch.uint8, device=q.device)
    if case.layout == "dense":
        ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace, backend=kernels)
        k_offsets = integers([0, *accumulate(k_lens)])
        sizes = (case.heads, case.kv_heads, case.size, v.shape[-1])
        ragged.plan(q_offsets, k_offsets, *sizes, causal=causal, q_data_type=q.dtype)
        return lambda: ragged.run(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1))

    table, seq_lens, size = trial.args[3], trial.args[4], case.page_size
    pages = (q_offsets, integers([0, *accumulate(ceil_div(keys, size) for keys in k_lens)]), table[table >= 0])
    if case.latent:
        latent, width = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace, backend=kernels), v.shape[-1]
        latent.plan(
            *pages, seq_lens, case.heads, width, case.size - width, size, causal, case.size**-0.5, q.dtype, q.dtype
        )
        return lambda: latent.run(q[..., :width], q[..., width:], k[:, :, 0, :width], k[:, :, 0, width:])
    paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend=kernels)
    paged.plan(
        *pages,
        (seq_lens - 1) % size + 1,
        case.heads,
        case.kv_heads,
        case.size,
        size,
        causal=causal,
        q_data_type=q.dtype,
    )
    return lambda: paged.run(q, (k, v))


def _flash_attention_4(case: AttentionCase, trial: Trial) -> Call:
    from flash_attn import cute

    q, k, v = trial.args[:3]
    if case.layout == "dense":
        return lambda: cute.flash_attn_func(q, k, v, causal=True)[0]
    q_lens, k_lens = zip(*case.lengths, strict=True)
    attend = partial(
        cute.flash_attn_varlen_func,
        cu_seqlens_q=torch.tensor([0, *accumulate(q_lens)], dtype=torch.int32, device=q.device),
        max_seqlen_q=max(q_lens),
        max_seqlen_k=max(k_lens),
        page_table=trial.args[3].clamp(min=0),
        seqused_k=trial.args[4],
        causal=True,
        num_splits=0,  # it chooses
    )
    return lambda: attend(q, k, v)[0]


def unquantized(trial: Trial, device: torch.device) -> dict[str, Callable[[], Call]]:
    """The vendor's matmul for a `linear` case, on the weights' values in x's type."""
    x, weights, bias = trial.args
    weight = weights[0] if isinstance(weights, list) else weights
    vendor = "PyTorch" if device.type != "cuda" else "hipBLAS" if torch.version.hip else "cuBLAS"
    return {
        f"{vendor} {type_name(x.dtype)}": lambda: partial(
            torch.nn.functional.linear, x, weight.dequantize(x.dtype), bias
        )
    }
