import json

import pytest
import torch
from support import DEVICE, tilewave

import tilewave as tw
from tilewave.ops.attention.cases import AttentionCase
from tilewave.tools import bench_ops, peers, suites

CASE = {"name": "tiny", "kind": "dense", "q_heads": 4, "kv_heads": 2, "head_dim": 64, "seqs": [[2, 64, 64]]}


def test_the_command_times_tilewave_beside_a_peer(tmp_path):
    (tmp_path / "suite.json").write_text(json.dumps([CASE, CASE | {"name": "other"}]), encoding="utf-16")
    result = tilewave("bench-ops", "--suite", tmp_path / "suite.json", "--only", "^tiny", "-o", "json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    ours, peer = report["results"][:2]
    assert (report["version"], ours["case"], peer["implementation"]) == (1, "tiny", "PyTorch SDPA flash")
    assert ours["tflops"] * ours["us"] * 1e6 == pytest.approx(2 * (64 * 65 // 2) * 4 * 2 * 128)


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(peers, "available", lambda case, trial, device: {"wrong": lambda: lambda: trial.run() * 1.1})
    ours, wrong = bench_ops.measure("x", AttentionCase("dense", ((9, 9),)), DEVICE, None, bench_ops.Ceilings(1, 1, 1))
    assert ours.us > 0
    assert (wrong.us, wrong.failure[:12]) == (None, "wrong result")


def test_the_gpu_suite_reads():
    suite = suites.built_in(torch.device("cuda"))
    assert (len(suite), suite["16k-d128"].operations, suite["b32-8k-mla16"].bytes_moved) == (
        104,
        2199157473280,
        303104000,
    )
    assert suite["b64-4k-q4_0"].bytes_moved == 64 * (2 * 32 * 128 * 2 + 4096 * 8 * 2 * 4 * 18)


@pytest.mark.parametrize(
    "records", [{}, [], [5], [{}], [CASE, CASE], [CASE | {"seqs": [[10**9, 1, 1]]}], [CASE | {"kind": "x"}]]
)
def test_bad_suites(records, tmp_path):
    (tmp_path / "suite.json").write_text(json.dumps(records))
    with pytest.raises(tw.TilewaveError, match=r"suite\.json"):
        suites.read(tmp_path / "suite.json")
