"""The ops under torch.compile."""

import re
from ast import literal_eval
from dataclasses import replace
from math import prod

import pytest
import torch
from support import DEVICE, ints, python, randn, zeros
from torch._inductor.utils import run_and_get_code
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import tilewave as tw
from tilewave import flash_attn
from tilewave.ops.attention.cases import AttentionCase
from tilewave.ops.cache.cases import WriteCase
from tilewave.ops.experts.cases import ExpertCase
from tilewave.ops.linear.cases import LinearCase
from tilewave.ops.merge.cases import MergeCase
from tilewave.ops.recurrent.cases import RecurrenceCase
from tilewave.ops.rope.cases import RopeCase
from tilewave.ops.sparse.cases import SparseCase
from tilewave.ops.top_keys.cases import TopKeysCase

PAGED = AttentionCase("paged", ((1, 40), (9, 25)), lse=True)
CASES = [
    PAGED,
    replace(PAGED, layout="varlen", window=(7, 0), softcap=5.0, sinks=True, scale=0.2, lse=False),
    replace(PAGED, layout="dense", lengths=((9, 25),) * 2, mask="boolean", heads_first=True),
    replace(PAGED, formats=("q8_0", "q5_1"), scales="tensors"),
    replace(PAGED, tree=9, scales="heads"),
    RopeCase((9, 4, 64), tw.Rope(64, base=777.0, freq_factors=[1.5] * 32)),
    RopeCase((9, 4, 64), tw.Rope(64, mode="mrope", sections=(8, 12, 12)), view=True, in_place=True),
    WriteCase(),
    WriteCase(tw.Rope(64), format="q4_1"),
    WriteCase(latent=True),
    MergeCase((5, 20), sinks=True),
    LinearCase("q4_K", 3),
    RecurrenceCase("gated_linear_attention", state="absent"),
    RecurrenceCase("rwkv6"),
    RecurrenceCase("rwkv7", state="in place"),
    RecurrenceCase("gated_delta_rule", (2, 5, 2, 32), values=(6, 40)),
    SparseCase(),
    TopKeysCase(),
    RecurrenceCase("mamba2", (2, 5, 2, 32), values=(6, 40)),
    RecurrenceCase("gated_delta_rule", lengths=(3, 2, 0, 1), slots=(2, -1, 3, 0)),
    RecurrenceCase("rwkv6", lengths=(3, 0, 1, 4)),
    ExpertCase("q4_K", 9),
    ExpertCase("f16", 3, own_inputs=True, bias=False),
]


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "tilewave":
            self.calls.append((operator, tree_map_only(torch.Tensor, torch.clone, args)))
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_one_graph_is_right_and_its_operator_passes_opcheck(case):
    trial = case.build(DEVICE)
    result = torch.compile(trial.function, fullgraph=True, dynamic=True, backend="aot_eager")(
        *trial.args, **trial.kwargs
    )
    assert trial.error(result) <= trial.limit

    recorder = Recorder()

    def recording(graph, inputs):
        def run(*arguments):
            with recorder:
                return graph(*arguments)

        return run

    trial = replace(case, poisoned=False).build(DEVICE) if case.op == "attention" else case.build(DEVICE)
    torch.compile(trial.function, fullgraph=True, backend=recording)(*trial.args, **trial.kwargs)
    assert recorder.calls
    for operator, args in recorder.calls:
        torch.library.opcheck(operator, tree_map_only(torch.Tensor, torch.nan_to_num, args))  # NaN counts as changed


def step(q, k, v, positions, spec, caches, slots, table, lengths, offsets):
    q = tw.rope_and_write_kv(q * 2, k, v, positions, spec, caches[0], caches[1], slots)
    return tw.paged_attention(q, caches[0], caches[1], table, lengths, offsets, max_q_len=len(q)) + 1


def step_inputs(tokens, caches):
    q, k, v = (randn(tokens, heads, 64, seed=heads + seed) for seed, heads in enumerate((6, 3, 3)))
    places = torch.arange(tokens, device=DEVICE)
    return q, k, v, places, tw.Rope(64), caches, places + 16, ints(1, 2)[None], ints(tokens), ints(0, tokens)


def contents(caches):
    return [cache.to_ggml() if isinstance(cache, tw.QTensor) else cache for cache in caches]


CACHES = {
    "one input, a layer of many": lambda: zeros(3, 2, 997, 16, 3, 64)[1],
    "two inputs of one storage": lambda: list(zeros(2, 997, 16, 3, 64)),
    "quantized": lambda: [tw.QTensor.zeros((997, 16, 3, 64), name, device=DEVICE) for name in ("q8_0", "f8_e4m3")],
}


@pytest.mark.parametrize("new_caches", CACHES.values(), ids=CACHES)
def test_a_step_compiles_once_and_does_not_copy_the_cache(new_caches):
    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for tokens in (5, 9, 31):
        inputs, eager_inputs = (step_inputs(tokens, new_caches()) for _ in range(2))
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            assert torch.equal(compiled(*inputs), step(*eager_inputs))
    assert all(map(torch.equal, contents(inputs[5]), contents(eager_inputs[5])))

    torch.compiler.reset()
    _, [code] = run_and_get_code(torch.compile(step, fullgraph=True, dynamic=False), *inputs)
    shapes = [literal_eval(shape) for shape in re.findall(r"= empty_strided_\w+\((\(.*?\))", code)]
    assert 0 < max(map(prod, shapes)) <= inputs[0].numel()


@pytest.mark.gpu
def test_a_step_runs_in_the_compilers_own_cuda_graphs():
    inputs = list(step_inputs(7, zeros(2, 4, 16, 3, 64)))
    inputs[4] = tw.Rope(64, base=4321.0)  # whose table is not on the device yet
    torch._dynamo.mark_static_address(inputs[5])
    compiled = torch.compile(step, fullgraph=True, mode="reduce-overhead")
    results = [compiled(*inputs).clone() for _ in range(4)]
    assert torch.equal(results[-1], step(*inputs))


def test_forward_accepts_gradients_and_backward_raises():
    q = randn(1, 5, 2, 16).requires_grad_()
    out = torch.compile(lambda q: tw.attention(q * 2, q, q), fullgraph=True, backend="aot_eager")(q)
    assert torch.equal(out, tw.attention(q * 2, q, q))
    with pytest.raises(tw.TilewaveError, match="no backward"):
        out.sum().backward()


def test_flash_attn_compiles():
    def decode(q, k, v, k_cache, v_cache, lengths):
        return flash_attn.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=lengths, causal=True)

    def inputs():
        return *(randn(2, n, 2, 16, seed=seed) for seed, n in enumerate((3, 3, 3, 20, 20))), ints(4, 11)

    assert torch.equal(torch.compile(decode, fullgraph=True, backend="aot_eager")(*inputs()), decode(*inputs()))


def test_an_op_and_its_spec_may_first_appear_inside_the_compiled_function():
    result = python(
        "-c",
        "import torch, tilewave as tw\n"
        "def f(x): return tw.rope(x, torch.arange(len(x)), tw.Rope(8, base=50.0))\n"
        "x = torch.randn(3, 2, 8)\n"
        "assert torch.equal(torch.compile(f, fullgraph=True, dynamic=True, backend='eager')(x), f(x))",
    )
    assert result.returncode == 0, result.stderr
