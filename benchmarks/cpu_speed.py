"""Tokens a second on a CPU, beside llama.cpp with the better of its two `--repack` settings.

python benchmarks/cpu_speed.py LLAMA_CPP_BIN MODEL.gguf... [--rounds 3] [--short]

The programs take turns, and each figure is the median of its rounds.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import psutil

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("bin", type=Path, help="the folder with llama-bench and llama-batched-bench")
parser.add_argument("models", type=Path, nargs="+")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
parser.add_argument("--short", action="store_true", help="only pp64 and tg32")
options = parser.parse_args()

TESTS = ["-p 64 -n 32 -r 3"] if options.short else ["-p 8,64,512 -n 32 -r 3", "-p 0 -n 32 -d 4096 -r 2"]
BATCH = "-npp 64 -ntg 32 -npl 4 --output-format jsonl"
TILEWAVE = [sys.executable, "-m", "tilewave"]
PROGRAMS = {
    "tilewave": ([*TILEWAVE, "bench", "-dev", "cpu"], [*TILEWAVE, "bench-batched", "-dev", "cpu"]),
    "plain": (
        [options.bin / "llama-bench", "--repack", "0"],
        [options.bin / "llama-batched-bench", "-c", "1024", "--no-repack"],
    ),
    "repacked": ([options.bin / "llama-bench", "--repack", "1"], [options.bin / "llama-batched-bench", "-c", "1024"]),
}


def rows(command, model, flags):
    whole = [*command, "-m", model, "-t", str(options.threads), *flags.split()]
    printed = subprocess.run(whole, capture_output=True, text=True, check=True)
    return [
        json.loads(line[line.index("{") :]) for line in (printed.stdout + printed.stderr).splitlines() if '{"' in line
    ]


def rates(model, bench, batched):
    for row in (row for flags in TESTS for row in rows(bench, model, f"{flags} -o jsonl")):
        test = f"pp{row['n_prompt']}" if row["n_prompt"] else f"tg{row['n_gen']}"
        yield test + (f" @ d{row['n_depth']}" if row["n_depth"] else ""), row["avg_ts"]
    if not options.short:
        yield "b4", rows(batched, model, BATCH)[-1]["speed_tg"]


ratios = []
for model in options.models:
    samples = defaultdict(lambda: defaultdict(list))
    for _ in range(options.rounds):
        for program, commands in PROGRAMS.items():
            for test, rate in rates(model, *commands):
                samples[test][program].append(rate)
    for test, by_program in samples.items():
        ours, *theirs = map(statistics.median, by_program.values())
        ratios.append(ours / max(theirs))
        print(f"| {model.stem} | {test} | {ours:.1f} | {max(theirs):.1f} | {ratios[-1]:.2f} |", flush=True)
print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")
