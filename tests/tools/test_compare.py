"""`compare` on llama.cpp's real output. Its users published the figures in strix-halo.txt and perf-lines.txt."""

import csv
import io
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from support import LLAMA_CPP, python, tilewave

from tilewave.errors import InvalidValueError
from tilewave.tools.results import page
from tilewave.tools.results.comparison import compare
from tilewave.tools.sweep.store import runs_in

SAMPLES = Path(__file__).with_name("results")
CPU = [SAMPLES / f"cpu.{ending}" for ending in ("md", "csv", "json", "jsonl")]
STRIX = SAMPLES / "strix-halo.txt"


def compared(*paths, notes=None):
    return compare([run for path in paths for run in runs_in(path, [] if notes is None else notes)])


def ratios(comparison, run):
    return {row.name: round(ratio.value, 2) for row, ratio in comparison.ratios(run)}


def figures(comparison):
    return [(row.name, [cell and (cell.mean, cell.deviation) for cell in row.cells]) for row in comparison.rows]


def saved(tmp_path, content, name="results"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


def test_a_transcript():
    comparison = compared(STRIX)
    assert ratios(comparison, 2) == {"pp512": 1.70, "tg128": 0.98}
    assert comparison.runs[2].label == "ROCBLAS_USE_HIPBLASLT=1, build-rocwmma/bin/llama-bench"
    assert [ratio.verdict for _, ratio in comparison.ratios(1)] == ["slower", "same"]
    assert [finding[:5] for finding in comparison.findings()] == ["Run 3", "Run 4"]
    assert "prompts got faster (1.70x) but generation got slower (0.98x)" in tilewave("compare", STRIX).stdout


def test_timing_lines():
    comparison = compared(SAMPLES / "perf-lines.txt")
    assert ratios(comparison, 1) == {"prompt": 1.07, "generation": 1.11}
    assert [run.label for run in comparison.runs] == ["before", "after"]


def test_the_four_formats_line_up():
    comparison = compared(*CPU)
    assert (len(comparison.rows), comparison.unmatched()) == (8, [])
    assert [run.label for run in comparison.runs] == [path.name for path in CPU]
    assert comparison.shared() == "llama 256M Q8_0, BLAS, build 3c585b3 (1)"
    row = comparison.rows[-1]
    assert (row.name, [round(cell.mean, 2) for cell in row.cells]) == ("fa=1 tg4 @ d32", [52.53, 69.34, 70.2, 69.08])


def spreadsheet(text):
    out = io.StringIO()
    rows = ([re.sub(r"^(\d+)\.(\d+)$", r"\1,\2", cell) for cell in row] for row in csv.reader(io.StringIO(text)))
    csv.writer(out, delimiter=";").writerows([["My results"], [], *rows, [""] * 41, ["Total", *[""] * 32, *[9] * 8]])
    return out.getvalue().replace("avg_ts", "AVG_TS")


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


FORMS = {
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "colours": each_line(lambda line: f"\x1b[32m{line}\x1b[0m"),
    "quoted": lambda text: "Look at this:\n> ```\n" + each_line(lambda line: f"> {line}")(text) + "> ```\nOdd, no?",
    "ci log": each_line(lambda line: f"2026-01-02T03:04:05.6789Z {line}"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("path", [*CPU, STRIX, SAMPLES / "perf-lines.txt"], ids=lambda path: path.name)
def test_files_as_people_save_them(path, form, tmp_path):
    notes = []
    assert figures(compared(saved(tmp_path, FORMS[form](path.read_text("utf-8"))), notes=notes)) == figures(
        compared(path)
    )
    assert notes == []


def test_a_spreadsheets_csv(tmp_path):
    comparison = compared(CPU[1], saved(tmp_path, spreadsheet(CPU[1].read_text())))
    assert list(ratios(comparison, 1).values()) == [1.0] * 8
    assert comparison.runs[1].label.endswith("/results")


@pytest.mark.parametrize("path", CPU, ids=lambda path: path.name)
def test_a_cut_off_file_gives_its_whole_results_and_says_so(path, tmp_path):
    text, notes = path.read_text("utf-8"), []
    comparison = compared(path, saved(tmp_path, text[: len(text) * 7 // 10]), notes=notes)
    kept = ratios(comparison, 1)
    assert set(kept.values()) == {1.0}
    assert (len(kept) + len(comparison.unmatched()), len(notes), "cut off" in notes[0]) == (8, 1, True)


OLD = """| model | size | params | backend | ngl | test | t/s |
| --- | ---: | ---: | --- | --: | --- | ---: |
| llama 7B mostly Q4_K - Medium | 3.80 GiB | 6.74 B | CUDA | 99 | pp 512 | {} ± 2.00 |
| llama 7B mostly Q4_K - Medium | 3.80 GiB | 6.74 B | CUDA | 99 | tg 64 | 40.00 ± 0.10 |
"""


def test_older_columns_and_what_has_no_counterpart(tmp_path):
    old_csv = "build_commit,cuda,model_filename,n_prompt,n_gen,avg_ts,stddev_ts\nabc,1,m.gguf,512,0,300.0,1.0\n"
    comparison = compared(saved(tmp_path, OLD.format("600.00"), "a"), saved(tmp_path, old_csv, "b"))
    assert ratios(comparison, 1) == {"pp512": 0.5}
    assert [(row.name, runs) for row, runs in comparison.unmatched()] == [("tg64", [1])]


def test_two_models_in_a_run_are_not_mixed_up(tmp_path):
    def both(first, second):
        return OLD.format(first) + OLD.format(second).replace("3.80", "7.16").split("\n", 2)[2]

    swapped = both("50.00", "300.00").replace("3.80", "x").replace("7.16", "3.80").replace("| x", "| 7.16")
    comparison = compared(saved(tmp_path, both("600.00", "100.00"), "a"), saved(tmp_path, swapped, "b"))
    assert sorted(ratios(comparison, 1).values()) == [0.5, 0.5, 1.0, 1.0]


@pytest.mark.parametrize(("speed", "spread", "status"), [(560, "2.00", 1), (580, "2.00", 0), (560, "90.00", 0)])
def test_only_a_real_slowdown_fails(speed, spread, status, tmp_path):
    after = saved(tmp_path, OLD.format(speed).replace("2.00", spread), "b")
    assert tilewave("compare", saved(tmp_path, OLD.format(600)), after, "--fail-below", "0.95").returncode == status


def test_a_gate_that_compares_nothing_does_not_pass():
    assert tilewave("compare", CPU[0], SAMPLES / "perf-lines.txt", "--fail-below", "0.95").returncode == 1
    assert tilewave("compare", CPU[0], "--fail-below", "0.95").returncode == 2


def test_version_1_results_open(tmp_path):
    for name in ("bench-v1.json", "bench-v1.md"):
        assert list(ratios(compared(CPU[2], SAMPLES / name), 1)) == ["fa=1 pp16", "fa=1 tg4"]
    report = json.loads((SAMPLES / "bench-ops-v1.json").read_text())
    report["results"][0]["us"] *= 2
    comparison = compared(
        SAMPLES / "bench-ops-v1.json", saved(tmp_path, json.dumps(report)), SAMPLES / "bench-ops-v1.md"
    )
    assert ratios(comparison, 1) == {"tilewave pp512": 0.5, "PyTorch SDPA flash pp512": 1.0}
    assert len(ratios(comparison, 2)) == 2
    assert [(run.label, len(run.measurements)) for run in compared(SAMPLES / "sweep-v1").runs] == [
        ("llama.cpp", 4),
        ("tilewave", 4),
    ]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "holds no results"),
        (OLD.format("nan"), "line 3: t/s is"),
        (OLD.format("0.00"), "above 0"),
        (OLD.format("1,234"), "decimals or thousands"),
        ('{"n_prompt": 1, "n_gen": 0}', "lacks avg_ts"),
        ('{"n_prompt": 1, "n_gen": 0, "avg_ts": 1, "format_version": 2}', "upgrade"),
        ('{"a":' * 50_000, "results"),
    ],
    ids=lambda value: value[:12],
)
def test_bad_files(content, words, tmp_path):
    with pytest.raises(InvalidValueError, match=words):
        compared(saved(tmp_path, content))


def test_text_stays_text(tmp_path):
    name = '<img src=x onerror="alert(1)">$\\x$\x1b]0;title\x07{{ 7 * 7 }}'
    rows = [json.loads(line) | {"model_type": name, "backends": name} for line in CPU[3].read_text().splitlines()]
    odd = saved(tmp_path, json.dumps(rows))
    result = tilewave("compare", odd, CPU[0], "--html", tmp_path / "page.html")
    assert (result.returncode, "\x1b" in result.stdout, "\\x1b]0;title" in result.stdout) == (0, False, True)

    tags, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.feed(text := (tmp_path / "page.html").read_text("utf-8"))
    assert ("svg" in tags, tags & {"img", "script", "link"}, "{{ 7 * 7 }}" in text, "http:" in text) == (
        True,
        set(),
        True,
        False,
    )


def test_the_page_draws_runs_in_time_order():
    text = page.render(compared(CPU[3], CPU[1], CPU[2]), [])
    assert text.count("<svg") == 8
    assert re.findall(r">(\d)</text>", text[text.index("Across runs") :])[:3] == ["2", "3", "1"]


def test_json_needs_no_pytorch():
    code = "import sys; sys.modules['torch'] = None; from tilewave.cli import main; main()"
    report = json.loads(python("-c", code, "compare", "-", "--json", stdin=STRIX.read_text("utf-8")).stdout)
    assert report["tests"][0]["results"][2]["ratio"] == pytest.approx(1006.80 / 592.28)


def bench_table(model, speed, *, build=7000, **settings):
    names, values = ("".join(f" {own} |" for own in part) for part in (settings, settings.values()))
    head = f"| model | size | params | backend | ngl |{names} test | t/s |\n{'| --- ' * (7 + len(settings))}|\n"
    return f"{head}| {model} | {len(model)} GiB | 1 B | Vulkan | 99 |{values} tg8 | {speed} |\n\nbuild: abc ({build})\n"


def test_a_table_ends_where_it_ends(tmp_path):
    banner = "ggml_vulkan: 0 = GPU | uma: 1 | fp16: 1 | bf16: 0 | warp size: 64 | int dot: 1 | matrix cores: none\n"
    other = "\n| a | b | c | d | e | f | g |\n|---|---|---|---|---|---|---|\n| 1 | 2 | 3 | 4 | 5 | 6 | 7 |\n"
    text, notes = "".join(banner + bench_table("m", speed).partition("build")[0] for speed in (10, 20)) + other, []
    assert (ratios(compared(saved(tmp_path, text), notes=notes), 1), notes) == ({"tg8": 2.0}, [])


def test_todays_columns_in_every_format():
    comparison = compared(*(SAMPLES / f"load-mode.{ending}" for ending in ("md", "csv", "jsonl")))
    assert [row.name for row in comparison.rows] == [
        f"lm={m} {test}" for m in ("none", "mmap") for test in ("pp16", "tg4")
    ]
    assert (comparison.unmatched(), {run.facts["fa"] for run in comparison.runs}) == ([], {"auto"})


def test_no_column_for_flash_attention_means_what_that_build_does(tmp_path):
    text = bench_table("m", 10, build=9000) + bench_table("m", 10, build=9999) + bench_table("m", 10, fa=-1)
    assert [run.facts["fa"] for run in compared(saved(tmp_path, text)).runs] == ["0", "auto", "auto"]


ROW = {"model_type": "m", "model_size": 10**9, "model_n_params": 10**9, "n_prompt": 8, "n_gen": 0}


def rows_in(tmp_path, name, *rows):
    return saved(tmp_path, "".join(json.dumps(ROW | row) + "\n" for row in rows), name)


def test_an_unknown_field_tells_tests_apart_however_its_number_is_written(tmp_path):
    before = rows_in(tmp_path, "a", {"turbo": 0, "avg_ts": 1}, {"turbo": 1, "avg_ts": 2})
    after = rows_in(tmp_path, "b", {"turbo": 1.0, "avg_ts": 6}, {"turbo": 0.0, "avg_ts": 2})
    assert ratios(compared(before, after), 1) == {"turbo=0 pp8": 2.0, "turbo=1 pp8": 3.0}


def test_models_pair_by_identity(tmp_path):
    base, tuned = {"model_filename": "base.gguf", "avg_ts": 1}, {"model_filename": "tuned.gguf", "avg_ts": 5}
    comparison = compared(rows_in(tmp_path, "a", base, tuned), rows_in(tmp_path, "b", tuned, base))
    assert list(ratios(comparison, 1).values()) == [1.0, 1.0]
    here = saved(tmp_path, bench_table("small", 10) + bench_table("largest", 1), "here")
    there = saved(tmp_path, bench_table("largest", 3) + bench_table("small", 20), "there")
    assert ratios(compared(here, there), 1) == {"small tg8": 2.0, "largest tg8": 3.0}


def test_llama_batched_bench():
    first = compared(SAMPLES / "batched.jsonl").rows[:2]
    assert [(row.name, round(row.first.mean)) for row in first] == [("pp512 x1", 5134), ("tg128 x1 @ d512", 256)]
    table = [line.split("|") for line in (SAMPLES / "batched.md").read_text().splitlines() if re.match(r"\| +\d", line)]
    want = [float(cells[column]) for cells in table for column in (6, 8)]
    assert [row.first.mean for row in compared(SAMPLES / "batched.md").rows] == want


@pytest.mark.skipif(LLAMA_CPP is None, reason="needs TILEWAVE_LLAMA_CPP")
def test_llama_cpps_reports_of_two_machines():
    notes = []
    comparison = compared(LLAMA_CPP / "benches/dgx-spark", LLAMA_CPP / "benches/mac-m2-ultra", notes=notes)
    assert (len(comparison.runs), len({row.model for row in comparison.rows}), comparison.unmatched(), notes) == (
        2,
        6,
        [],
        [],
    )
    assert ratios(comparison, 1)["gpt-oss 20B MXFP4 MoE pp2048"] == round(2713.40 / 4505.82, 2)


def test_a_full_disk_and_standard_input_twice():
    code = "import sys; from tilewave.cli import main; sys.stdout = open('/dev/full', 'w'); main()"
    for result in (python("-c", code, "compare", STRIX), tilewave("compare", "-", "-")):
        assert (result.returncode, result.stderr.count("\n")) == (2, 1)
