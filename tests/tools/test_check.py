import csv
import io
import json
import shutil
from pathlib import Path

import pytest
import torch
from support import DEVICE, LLAMA_CPP, VECTORS, python, tilewave, vector_cases

import tilewave as tw
from tilewave.errors import InvalidValueError
from tilewave.tools import check, ggml_cases

ROPE = "ROPE(type=f32,ne_a=[64,4,2,1],n_dims=64,mode=2,n_ctx=512,fs=1.000000,ef=0.000000,af=1.000000,ff=0,v=0)"
ATTENTION = (
    "FLASH_ATTN_EXT(hsk=192,hsv=128,nh=2,nr23=[4,3],kv=70,nb=3,mask=1,sinks=1,max_bias=8.000000,"
    "logit_softcap=10.000000,prec=f32,type_KV=f16,permute=[0,2,1,3])"
)


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "cases").write_text(text, encoding)
    return ggml_cases.read(tmp_path / "cases")


def test_all_of_ggmls_rope_lines_pass(backend):
    result = tilewave("check", "--cases", VECTORS / "rope_cases.txt", *(["-b", backend] if backend else []))
    assert result.returncode == 0
    assert result.stdout.count(f": OK [{backend or ('triton' if DEVICE.type == 'cuda' else 'cpu')}]") == 108
    assert "108 passed, 0 failed, 0 unsupported" in result.stdout


def test_lines_mean_what_ggml_passes_to_the_op(tmp_path):
    vectors = [vector for vector in vector_cases("rope") if vector.get("table_rows")]
    assert vectors
    for vector in vectors:
        for listed in read(tmp_path, "\n".join(vector["table_rows"])):
            spec = listed.case.spec
            assert (spec.dims, list(spec.sections or [])) == (vector["n_dims"], vector["sections"] or [])
            for field in ("freq_scale", "ext_factor", "attn_factor", "beta_fast", "beta_slow"):
                assert getattr(spec, field) == pytest.approx(vector[field])


MUL_MAT = "MUL_MAT(type_a=q4_K,type_b=f32,m=16,n=3,k=256,bs=[1,1],nr=[2,1],per=[0,1,2,3],k_v=0,o=1,src_overlap=0,m_v=0)"
EXPERTS = "MUL_MAT_ID(type_a=q8_0,type_b=f32,n_mats=4,n_used=2,b=0,m=24,n=5,k=64,m_v=0,ids_offset=1,skip=1)"
DELTA = "GATED_DELTA_NET(type=f32,head_count=2,head_size=32,n_seq_tokens=4,n_seqs=3,v_repeat=2,permuted=1,kda=0,K=1)"
NEW_ROPE = (
    ROPE.replace("n_dims=64", "n_dims=32")
    .replace("ef=0", "ef=1")
    .replace("v=0", "v=2,inplace=1,n_offs=16,n_ctx_orig=4096,freq_base=150000.000000,beta_fast=32.000000,truncate=0")
)
NEW_ATTENTION = ATTENTION[:-1] + ",kv_view=1,v_is_view_of_k=0,n_kv_max=9,q_head_padding=1,mask_heads=8)"


def test_the_products_the_delta_rule_and_the_newer_fields(tmp_path, backend):
    listed = read(tmp_path, "\n".join([MUL_MAT, EXPERTS, DELTA, NEW_ROPE, NEW_ATTENTION]))
    linear, experts, delta, rope, attention = (one.case for one in listed)
    assert (linear.format, linear.rows, linear.outputs, linear.inputs) == ("q4_K", 6, 16, 256)
    assert (experts.tokens, experts.experts, experts.chosen, experts.outputs, experts.own_inputs) == (5, 4, 2, 24, True)
    assert (delta.shape, delta.values) == ((3, 4, 2, 32), (4, 32))
    assert rope.spec == tw.Rope(32, base=150000.0, ext_factor=1.0, original_context=4096, round_ramp=False)
    assert (rope.shape, rope.offset, attention.mask_heads) == ((1, 2, 4, 48), 80, 8)
    assert [check.judge(one, DEVICE, backend).status for one in listed] == ["OK"] * 5


@pytest.mark.parametrize(("delimiter", "quoting"), [(",", csv.QUOTE_ALL), *((d, csv.QUOTE_MINIMAL) for d in ",;\t")])
def test_csv_also_from_a_spreadsheet(delimiter, quoting, tmp_path):
    lines, table = [ROPE, MUL_MAT, EXPERTS], io.StringIO()
    rows = [["Vulkan0", *line[:-1].split("("), "support"] for line in [*lines, "ROPE_BACK(type=f32)"]]
    csv.writer(table, delimiter=delimiter, quoting=quoting).writerows([["backend_name", "op_name", "op_params"], *rows])
    assert read(tmp_path, table.getvalue()) == read(tmp_path, "\n".join(lines))
    with pytest.raises(InvalidValueError, match="line 2"):
        read(tmp_path, table.getvalue().partition(",v=0")[0])


@pytest.mark.skipif(not LLAMA_CPP, reason="TILEWAVE_LLAMA_CPP names no checkout")
def test_llama_cpps_table_of_ops():
    result = tilewave("check", "--cases", LLAMA_CPP / "docs/ops/Vulkan.csv", "-o", "ROPE")
    assert "448 passed, 0 failed, 0 unsupported" in result.stdout


def test_a_pasted_transcript(tmp_path, backend):
    wrapped = ATTENTION.replace("prec=", "\r\n      prec=")
    older = "FLASH_ATTN_EXT(hs=80,nh=2,kv=33,nb=1,mask=0,max_bias=0.000000,type_KV=bf16)"
    text = (
        f"Backend 1/2\n> {ROPE}: \x1b[1;32mOK\x1b[0m\n[FLASH_ATTN_EXT] ERR = 1 {wrapped}: FAIL\nADD(n=1): OK\n{older}"
    )
    listed = read(tmp_path, text, "utf-16")
    assert [one.name for one in listed] == [ROPE, ATTENTION, older]
    case = listed[1].case
    assert (case.heads, case.kv_heads, case.size, case.value_size, case.lengths) == (8, 2, 192, 128, ((3, 70),) * 3)
    assert (case.mask, case.sinks, case.alibi, case.softcap, case.dtype) == ("additive", True, True, 10, torch.float16)
    assert [check.judge(one, DEVICE, backend).status for one in listed] == ["OK"] * 3


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (ATTENTION.replace("f16", "iq4_nl"), "iq4_nl"),
        (ATTENTION.replace("hsk=192", "hsk=100"), "multiple of 8"),
        (ATTENTION.replace("kv=70", "kv=4000000000"), "check takes"),
        (ATTENTION.replace("prec", "novel=3,prec"), "novel=3"),
        (ROPE.replace("mode=2", "mode=4"), "mode 4"),
        (MUL_MAT.replace("bs=[1,1]", "bs=[3,1]"), "one matrix"),
        (MUL_MAT.replace("q4_K", "q8_1"), "q8_1"),
        (MUL_MAT.replace("k_v=0", "k_v=512"), "k_v=512"),
        (DELTA.replace("kda=0", "kda=1"), "one decay a head"),
    ],
)
def test_unsupported_lines_give_the_reason(line, words, tmp_path):
    verdict = check.judge(*read(tmp_path, line), DEVICE, None)
    assert (verdict.status, words in verdict.reason) == ("not supported", True)


@pytest.mark.parametrize(
    "line", [ROPE[:40], ROPE.replace("n_dims=64,", ""), ROPE.replace("[64,4,2,1]", "7"), ROPE.replace("=512", "=x")]
)
def test_a_damaged_line_is_named(line, tmp_path):
    with pytest.raises(InvalidValueError, match="line 2"):
        read(tmp_path, f"{ROPE}\n{line}\n")


def test_running_no_case_is_a_failure():
    assert tilewave("check", "--cases", "-", stdin=ATTENTION.replace("f16", "iq4_nl")).returncode == 1
    assert tilewave("check", "--cases", "-", stdin="nothing").returncode == 2


def test_json():
    result = tilewave("check", "-o", "MERGE_ATTENTION", "-b", "torch", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["totals"]) == (0, {"ok": 5, "failed": 0, "not_supported": 0})
    assert all(case["nmse"] <= case["limit"] for case in report["cases"])


def test_a_broken_kernel_fails(tmp_path):
    """A copy of the package whose RoPE kernel turns the wrong way."""
    pytest.importorskip("triton")
    kernel = shutil.copytree(Path(tw.__file__).parent, tmp_path / "tilewave") / "ops/rope/portable.py"
    source = kernel.read_text()
    assert " * cos - " in source
    kernel.write_text(source.replace(" * cos - ", " * cos + "))
    result = python("-m", "tilewave", "check", "-b", "triton", "--cases", "-", stdin=ROPE, PYTHONPATH=str(tmp_path))
    assert result.returncode == 1
    assert f"{ROPE}: FAIL [triton] [NMSE " in result.stdout
