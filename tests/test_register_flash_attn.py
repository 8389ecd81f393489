"""Registering changes what a process imports, so those tests each have their own."""

import pytest
import torch
from support import ints, python, randn

import tilewave as tw
from tilewave.flash_attn import _internals, _padding, _rotary

IN_TRANSFORMERS = """
import torch, tilewave as tw
assert tw.register_flash_attn() and tw.register_flash_attn()
import transformers
from transformers.utils import import_utils

if not torch.cuda.is_available():  # transformers takes flash-attn only where it sees a GPU
    import_utils.is_torch_cuda_available = lambda: True
    assert import_utils.is_flash_attn_2_available()
    transformers.PreTrainedModel._flash_attn_can_dispatch = lambda *_, **__: True
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
sizes = dict(vocab_size=99, hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, initializer_range=0.2)).to(device).half().eval()
tokens, mask = torch.randint(3, 99, (2, 9), device=device), torch.ones(2, 9, dtype=torch.long, device=device)
mask[0, :4] = 0
want = model(tokens, mask).logits[mask == 1]
prompts = [torch.randint(3, 99, (length,)).tolist() for length in (3, 40, 17)]
rules = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1, pad_token_id=0)
alone = [model.generate(torch.tensor([prompt], device=device), rules)[0, -6:].tolist() for prompt in prompts]

calls = []
from tilewave import flash_attn as ours
attend, ours._attend = ours._attend, lambda *given: calls.append(1) or attend(*given)
model.set_attn_implementation("flash_attention_2")
torch.testing.assert_close(model(tokens, mask).logits[mask == 1], want, atol=0.03, rtol=0)
assert len(calls) == 2

batching = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=32)
replies = model.generate_batch(prompts, rules, batching, progress_bar=False)
assert [reply.generated_tokens for reply in replies.values()] == alone and len(calls) > 2
print("agrees")
"""


def test_transformers_flash_attention_2_and_continuous_batching():
    result = python("-c", IN_TRANSFORMERS)
    assert result.stdout.split()[-1:] == ["agrees"], result.stderr


def test_an_installed_flash_attn_stays_unless_it_is_replaced(tmp_path):
    (tmp_path / "flash_attn.py").write_text("__version__ = 'real'")
    code = """import tilewave as tw
for replace in (False, True):
    registered = tw.register_flash_attn(replace=replace)
    import flash_attn
    print(registered, flash_attn.__version__)
from importlib.metadata import version
from flash_attn.flash_attn_interface import flash_attn_varlen_qkvpacked_func
from flash_attn.flash_attn_interface import _wrapped_flash_attn_backward, _wrapped_flash_attn_forward
from flash_attn.layers.rotary import RotaryEmbedding, apply_rotary_emb_func
from flash_attn.ops.triton.rotary import apply_rotary
print(version("flash-attn"))"""
    assert python("-c", code, PYTHONPATH=str(tmp_path)).stdout.split() == ["False", "real", "True", "2.8.3", "2.8.3"]


def test_the_passes_that_diffusers_calls():
    q, k, v = randn(3, 2, 9, 2, 32, dtype=torch.float32)
    out, lse, _, _ = _internals.forward(q, k, v, 0.0, 0.3, False, 2, 1, 0.0, None, False)
    seen = torch.ones(9, 9, dtype=torch.bool, device=q.device).triu(-2).tril(1)
    scores = (0.3 * torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double())).masked_fill(~seen, -torch.inf)
    torch.testing.assert_close(out, torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v.double()).float())
    torch.testing.assert_close(lse, scores.logsumexp(-1).float())
    with pytest.raises(tw.TilewaveError, match="no backward pass"):
        _internals.backward(out, q, k, v)


def test_padding_goes_and_comes_back():
    x, mask = randn(2, 3, 4), ints([0, 1, 1], [1, 0, 0])
    packed, indices, offsets, longest, used = _padding.unpad_input(x, mask)
    assert (indices.tolist(), offsets.tolist(), longest, used.tolist()) == ([1, 2, 3], [0, 2, 3], 2, [2, 1])
    assert torch.equal(_padding.pad_input(packed, indices, 2, 3), x * mask[:, :, None])


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embeddings(interleaved):
    qkv, starts = randn(2, 5, 3, 2, 32, dtype=torch.float32), ints(0, 7)
    spec = tw.Rope(16, base=500, mode="normal" if interleaved else "neox")
    q, k = (tw.rope(qkv[:, :, part], starts[:, None] + ints(*range(5)), spec) for part in range(2))
    want, module = torch.stack([q, k, qkv[:, :, 2]], 2), _rotary.RotaryEmbedding(16, 500, interleaved)
    torch.testing.assert_close(module(qkv.clone(), seqlen_offset=starts), want)
    torch.testing.assert_close(
        module(qkv.flatten(2, 3).clone(), seqlen_offset=starts, num_heads_q=2), want.flatten(2, 3)
    )
    torch.testing.assert_close(module(qkv[:, :, 0].clone(), qkv[:, :, 1:].clone(), starts), (q, want[:, :, 1:]))
    tables = module._cos_cached, module._sin_cached
    packed = _rotary.apply_rotary_emb(qkv[:, :, 0].flatten(0, 1), *tables, interleaved, False, starts, ints(0, 5, 10))
    torch.testing.assert_close(packed, q.flatten(0, 1))
    back = _internals.apply_rotary(packed, *tables, starts, ints(0, 5, 10), 5, interleaved, conjugate=True)
    torch.testing.assert_close(back, qkv[:, :, 0].flatten(0, 1))
