import csv
import json
import statistics
from pathlib import Path

import pytest
import transformers
from support import DEVICE, tilewave
from tiny import engine_of, fed

import tilewave as tw
from tilewave import checkpoints
from tilewave.checkpoints.shapes import MODELS
from tilewave.loading.blueprint import Blueprint
from tilewave.loading.options import LoadOptions
from tilewave.ops.case import nmse

LLAMA_BENCH = json.loads((Path(__file__).with_name("results") / "cpu.json").read_text())[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "sliding_window": 9}
    config = transformers.MistralConfig(**sizes, num_attention_heads=2, num_key_value_heads=1, initializer_range=0.2)
    path = tmp_path_factory.mktemp("model")
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path)
    return path


def test_a_sweep_has_llama_benchs_fields(folder):
    flags = ("-p", "8-16*2", "-n", "2", "-d", "0,20", "-fa", "0", "-fa", "1", "-ctk", "q8_0", "-r", "3", "-o", "json")
    rows = json.loads(tilewave("bench", "-m", folder, *flags).stdout)
    sizes = ((8, 0), (16, 0), (0, 2))
    assert [(row["flash_attn"], row["n_depth"], row["n_prompt"], row["n_gen"]) for row in rows] == [
        (flash, depth, *size) for flash in (False, True) for depth in (0, 20) for size in sizes
    ]
    for row in rows:
        assert {name: type(row[name]) for name in LLAMA_BENCH} == {name: type(v) for name, v in LLAMA_BENCH.items()}
        rates = [1e9 * (row["n_prompt"] + row["n_gen"]) / sample for sample in row["samples_ns"]]
        assert row["avg_ts"] == round(statistics.fmean(rates), 6)  # llama-bench prints six decimals
        assert row["stddev_ts"] == round(statistics.stdev(rates), 6)
        assert (len(rates), row["type_k"], row["tilewave_backend"] == "plain") == (3, "q8_0", not row["flash_attn"])


def test_markdown_and_csv(folder):
    flags = ("bench", "-m", folder, "-p", "0", "-n", "2", "-pg", "4,2", "-d", "5", "-r", "1")
    lines = tilewave(*flags).stdout.splitlines()
    assert [line.split("|")[-3].strip() for line in lines[2:4]] == ["tg2 @ d5", "pp4+tg2 @ d5"]
    assert lines[5] == f"build: tilewave-{tw.__version__} (0)"
    rows = list(csv.DictReader(tilewave(*flags, "-o", "csv").stdout.splitlines()))
    assert list(rows[0])[: len(LLAMA_BENCH) - 2] == list(LLAMA_BENCH)[:-2]
    assert (rows[1]["n_prompt"], rows[1]["flash_attn"]) == ("4", "1")


def test_plain_attention_gives_the_same_logits(folder):
    model = tw.load(folder, dtype="float32")
    engines = (engine_of(model, step_tokens=16, plain_attention=plain) for plain in (True, False))
    assert nmse(*(fed(engine, [list(range(31))], prompts=[30])[0] for engine in engines)) < 1e-10


def test_bench_batched_has_llama_batched_benchs_fields(folder):
    flags = ("bench-batched", "-m", folder, "-npp", "20", "-ntg", "0,3", "-npl", "1,4", "-ub", "32")
    rows = [json.loads(line) for line in tilewave(*flags, "--output-format", "jsonl").stdout.splitlines()]
    theirs = json.loads((Path(__file__).with_name("results") / "batched.jsonl").read_text().splitlines()[0])
    assert [(row["tg"], row["pl"], row["n_kv"]) for row in rows] == [(0, 1, 20), (0, 4, 80), (3, 1, 23), (3, 4, 92)]
    assert list(rows[3])[: len(theirs)] == list(theirs)
    assert rows[3]["speed_tg"] == pytest.approx(12 / rows[3]["t_tg"], rel=0.01)
    assert rows[3]["speed_pp"] == pytest.approx(80 / rows[3]["t_pp"], rel=0.01)
    lines = tilewave(*flags).stdout.splitlines()
    assert (
        lines[0]
        == "|    PP |     TG |    B |   N_KV |   T_PP s | S_PP t/s |   T_TG s | S_TG t/s |      T s |    S t/s |"
    )
    assert lines[5].startswith("|    20 |      3 |    4 |     92 |")
    refused = tilewave(*flags, "-npl", "0")
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)


@pytest.mark.parametrize(
    ("name", "parameters", "gib"),
    [
        ("llama-2-7b:Q4_K_M", 6738415616, 3.80),
        ("llama-3-8b:q4_k_m", 8030261248, 4.58),
        ("qwen2-0.5b:Q8_0", 494032768, 0.49),
    ],
)
def test_random_models_have_the_published_sizes(name, parameters, gib):
    weights = Blueprint.of(checkpoints.find(f"random:{name}"), LoadOptions(dtype="float16")).weights
    assert (weights.parameters, round(weights.stored_bytes / 2**30, 2)) == (parameters, gib)


def test_random_weights_are_labelled_and_stay_finite(monkeypatch):
    smaller = {"num_hidden_layers": 64, "hidden_size": 256, "intermediate_size": 288, "vocab_size": 8, "head_dim": 64}
    monkeypatch.setitem(MODELS, "tiny", MODELS["qwen2-0.5b"] | smaller)
    assert "random weights" in checkpoints.find("random:tiny").description
    assert tw.load("random:tiny", dtype="float16", device=DEVICE).logits([1, 2, 3]).isfinite().all()


@pytest.mark.parametrize(
    "flags", [("-p", "-1"), ("-p", "0-9*2"), ("-p", "0", "-n", "0"), ("-d", "1-99999"), ("-fa", "2"), ("-ctk", "q4_K")]
)
def test_bad_flags(flags):
    result = tilewave("bench", "-m", "random:qwen2-0.5b", *flags)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
