"""Two ranks on gloo against one process. Each rank runs this file."""

import sys

import pytest
import torch
import torch.distributed as dist
from support import ints, randn, torchrun

import tilewave as tw
from tilewave.ops.attention import reference
from tilewave.ops.case import nmse


def sharded_cache(rank):
    q, k, v = (randn(2, n, heads, 16, dtype=torch.float32, seed=n + heads) for n, heads in ((5, 4), (40, 2), (41, 2)))
    v, sinks, slopes = v[:, :40], randn(4, seed=1), randn(4, seed=2).abs()
    for cut in (25, 38, 40, 0):  # the last two leave a rank with no keys
        own = slice(cut, None) if rank else slice(cut)
        for options in ({}, {"causal": True, "sinks": sinks}, {"window": (9, 1), "alibi_slopes": slopes}):
            got = tw.distributed.attention(q, k[:, own], v[:, own], kv_start=ints(0, 30), return_lse=True, **options)
            for b, start in enumerate((0, 30)):
                want = reference.attend(q[b], k[b], v[b], kv_start=start, **options)
                assert max(nmse(got[0][b], want[0]), nmse(got[1][b], want[1])) < 1e-10

    # Sequence 0 has 24 keys on rank 0 and 9 on rank 1. Sequence 1 has all its 13 on rank 0.
    k_pages, v_pages = k.view(10, 8, 2, 16), v.reshape(10, 8, 2, 16)
    table, lengths = (ints(3, 4, 0, 0, 0, 0), ints(9, 0)) if rank else (ints(0, 1, 2, 5, 6, 0), ints(24, 13))
    got = tw.distributed.paged_attention(q[0], k_pages, v_pages, table.view(2, 3), lengths, ints(0, 4, 5))
    parts = ((q[0, :4], k[0, :33], v[0, :33]), (q[0, 4:], k[1, :13], v[1, :13]))
    assert nmse(got, torch.cat([reference.attend(*part, causal=True)[0] for part in parts])) < 1e-10


def tensor_parallel(folder):
    from transformers import AutoModelForCausalLM

    tw.register_transformers()
    whole = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    split = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="tilewave", tp_plan="auto")
    assert split.model.layers[0].self_attn.q_proj.weight.to_local().shape == (32, 64)
    tokens = torch.randint(3, 99, (2, 12), generator=torch.Generator().manual_seed(0))
    kept = torch.arange(12) >= torch.tensor([[0], [5]])
    with torch.no_grad():
        assert nmse(split(tokens, kept).logits[kept], whole(tokens, kept).logits[kept]) < 1e-10
    wanted = {"attention_mask": kept.long(), "max_new_tokens": 5, "do_sample": False}
    assert torch.equal(split.generate(tokens, **wanted), whole.generate(tokens, **wanted))


def test_two_ranks_equal_one_process(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=100, num_hidden_layers=2, initializer_range=0.2, **sizes)
    LlamaForCausalLM(config).save_pretrained(tmp_path)
    result = torchrun(__file__, tmp_path, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("passed") == 2


def test_no_group_is_an_error():
    with pytest.raises(tw.TilewaveError, match="init_process_group"):
        tw.distributed.attention(*[randn(1, 2, 1, 8)] * 3)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    sharded_cache(dist.get_rank())
    tensor_parallel(sys.argv[1])
    dist.destroy_process_group()
    print("passed")
