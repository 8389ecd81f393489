import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, assert_passes, ints, randn, zeros
from torch.nn.functional import normalize

import tilewave as tw
from tilewave.ops.case import nmse
from tilewave.ops.recurrent.cases import RecurrenceCase
from tilewave.ops.recurrent.problem import RULES


@pytest.mark.parametrize("rule", RULES)
def test_two_calls_equal_one(rule, backend):
    trial = RecurrenceCase(rule, (2, 7, 1, 64)).build(DEVICE)
    out, state = trial.run(backend)
    carried = trial.kwargs["state"]
    for tokens in (slice(0, 3), slice(3, 7)):
        part = trial.kwargs | {name: trial.kwargs[name][:, tokens] for name in RULES[rule].inputs}
        part_out, part_state = trial.function(**part, state_out=carried, backend=backend)
        assert part_state is carried
        assert nmse(part_out, out[:, tokens]) < 1e-12
    assert nmse(carried, state) < 1e-12


@settings(max_examples=12)
@given(
    rule=st.sampled_from(list(RULES)),
    shape=st.tuples(st.integers(0, 2), st.integers(0, 6), st.integers(0, 3), st.sampled_from([24, 1])),
    state=st.sampled_from(["given", "absent", "in place"]),
)
def test_random_shapes(rule, shape, state, backend):
    assert_passes(RecurrenceCase(rule, shape, state=state), backend)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"r": zeros(2, 3, 8)}, "r has shape"),
        ({"r": zeros(1, 3, 2, 512)}, "head size from 1 to 256"),
        ({"decay": zeros(1, 3, 2, 1)}, "decay has shape"),
        ({"v": zeros(1, 3, 2, 8, dtype=torch.int32)}, "v has type int32"),
        ({"u": zeros(8)}, "u has shape"),
        ({"u": None}, "u is NoneType"),
        ({"state": zeros(1, 2, 8, 8)}, "state has type float16"),
        ({"state_out": zeros(1, 1, 8, 8, dtype=torch.float32).expand(1, 2, 8, 8)}, "state_out is an expanded view"),
    ],
)
def test_bad_input_is_named(change, named):
    good = dict.fromkeys(RULES["rwkv6"].inputs, zeros(1, 3, 2, 8)) | {"u": zeros(2, 8)}
    with pytest.raises(tw.TilewaveError, match=named):
        tw.rwkv6(**good | change)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"v": zeros(1, 3, 3, 8)}, "whole multiple of k's 2"),
        ({"beta": zeros(1, 3, 2)}, "beta has shape"),
        ({"cu_seqlens": zeros(2)}, "cu_seqlens has type float16"),
        ({"state_slots": ints(0)}, "state"),
    ],
)
def test_bad_input_to_the_delta_rule_is_named(change, named):
    good = dict.fromkeys(["q", "k"], zeros(1, 3, 2, 8)) | dict.fromkeys(["log_decay", "beta"], zeros(1, 3, 4))
    with pytest.raises(tw.TilewaveError, match=named):
        tw.gated_delta_rule(**good | {"v": zeros(1, 3, 4, 8)} | change)


def test_the_delta_rule_against_transformers(backend):
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

    q, k, v = (normalize(randn(2, 9, 2, 16, dtype=torch.float32, seed=seed), dim=-1) for seed in range(3))
    decay, beta = randn(2, 2, 9, 2, dtype=torch.float32).sigmoid()
    want = torch_recurrent_gated_delta_rule(q, k, v, decay.log(), beta, initial_state=None, output_final_state=True)
    assert max(map(nmse, tw.gated_delta_rule(q, k, v, decay.log(), beta, backend=backend), want)) < 1e-10


def test_mamba2_agrees_with_transformers(backend):
    from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

    given = RecurrenceCase("mamba2", (2, 21, 2, 16), values=(4, 8)).build(DEVICE).kwargs
    x, dt, a, b, c, d = (given[name] for name in ("x", "dt", "a", "b", "c", "d"))
    want = mamba2_chunk_scan(x, dt, a, b, c, 8, D=d, dt_bias=given["dt_bias"], dt_softplus=True)
    assert nmse(tw.mamba2(x, dt, a, b, c, d, dt_bias=given["dt_bias"], backend=backend)[0], want) < 1e-10
