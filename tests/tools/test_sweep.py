"""`sweep`, with a small script in llama-bench's place."""

import itertools
import json
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from support import tilewave

from tilewave.tools.sweep import running
from tilewave.tools.sweep.plan import Job, Plan

BENCH = """
import json, os, sys, time
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
depth = int(flags.get("-d", 0))
with open("calls", "a") as calls:
    print(os.environ["NAME"], flags["-m"], depth, file=calls)
if depth == 2 and os.environ.get("FAULT") == "crash":
    sys.exit("out of memory")
if depth == 2 and (os.environ.get("FAULT") == "hang" or os.path.exists("hold")):
    open("pid", "w").write(str(os.getpid()))
    time.sleep(60)
speed = float(os.environ["SPEED"]) / (1 + depth)
print(json.dumps({"model_filename": flags["-m"], "n_prompt": 8, "n_gen": 0, "n_depth": depth, "avg_ts": speed}))
"""


def plan(folder, head='models = ["m; touch shell"]\ndepths = [0, 2, 3]', **faults):
    (folder / "bench.py").write_text(BENCH)
    text = head
    for name, speed in (("old", 100), ("new", 150)):
        text += f'\n[[variants]]\nname = "{name}"\ncommand = ["{sys.executable}", "bench.py"]\n'
        text += f'env = {{ NAME = "{name}", SPEED = {speed}, FAULT = "{faults.get(name, "")}" }}'
    (folder / "plan.toml").write_text(text)
    return ("sweep", folder / "plan.toml", "--results", folder / "results")


def calls(folder):
    return [(line.split()[0], int(line.split()[-1])) for line in (folder / "calls").read_text().splitlines()]


def compared(folder):
    report = json.loads(tilewave("compare", folder, "--json").stdout)
    ratios = [test["results"][1] and round(test["results"][1]["ratio"], 6) for test in report["tests"]]
    return [run["label"] for run in report["runs"]], ratios, report["notes"]


def test_variants_take_turns_and_a_second_run_does_nothing(tmp_path):
    command = plan(tmp_path)
    assert [tilewave(*command).returncode for _ in range(2)] == [0, 0]
    assert calls(tmp_path) == [("old", 0), ("new", 0), ("new", 2), ("old", 2), ("old", 3), ("new", 3)]
    assert compared(tmp_path / "results") == (["old", "new"], [1.5] * 3, [])
    assert not (tmp_path / "shell").exists()
    assert json.loads(next((tmp_path / "results").iterdir()).read_text())["machine"]["cpu"]


@pytest.mark.parametrize(("fault", "words"), [("crash", "failed: its exit status was 1"), ("hang", "timed out")])
def test_a_failure_is_recorded_and_the_sweep_goes_on(fault, words, tmp_path):
    command = plan(tmp_path, 'models = ["m"]\ndepths = [0, 2, 3]\ntimeout = 2', new=fault)
    assert [tilewave(*command).returncode for _ in range(2)] == [1, 1]
    _, ratios, notes = compared(tmp_path / "results")
    assert (len(calls(tmp_path)), ratios, words in notes[0]) == (6, [1.5, None, 1.5], True)
    tilewave(*command, "--retry")
    assert calls(tmp_path)[6:] == [("new", 2)]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(pid):
    try:
        return ") Z" in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return True


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM], ids=lambda stop: stop.name)
def test_a_killed_sweep_resumes(stop, tmp_path):
    command, pid = plan(tmp_path), tmp_path / "pid"
    (tmp_path / "hold").touch()
    with subprocess.Popen([sys.executable, "-m", "tilewave", *command]) as sweep:
        wait_until(lambda: pid.exists() and pid.read_text())
        assert "another sweep" in tilewave(*command).stderr
        sweep.send_signal(stop)
    wait_until(lambda: has_ended(pid.read_text()))
    (tmp_path / "hold").unlink()
    assert "4 run now, 2 from before" in tilewave(*command).stdout
    assert calls(tmp_path)[2:] == [("new", 2), ("new", 2), ("old", 2), ("old", 3), ("new", 3)]
    assert compared(tmp_path / "results") == (["old", "new"], [1.5] * 3, [])


def test_nights_and_rounds(tmp_path):
    command = plan(tmp_path, 'version = 1\nmodels = ["m"]\nrounds = 2')[:-1]
    for night in ("tue", "mon"):
        tilewave(*command, tmp_path / "nights" / night)
    assert len(calls(tmp_path)) == 8
    assert compared(tmp_path / "nights")[:2] == (["tue, old", "tue, new", "mon, old", "mon, new"], [1.5])


def test_a_version_1_plan_opens(tmp_path):
    result = tilewave("sweep", Path(__file__).with_name("results") / "plan-v1.toml", "--results", tmp_path, "--dry-run")
    assert (
        result.stdout.splitlines()[2]
        == "OMP_NUM_THREADS=2 tilewave bench -p 16 -n 4 -r 3 -fa 1 -m smol-Q8_0.gguf -d 64 -o jsonl"
    )


VARIANT = '\n[[variants]]\nname = "a"\ncommand = ["true"]'


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("models = [", "cannot be used"),
        ("version = 2", "version is 2"),
        ('models = ["m"]', "variants: Field required"),
        ('models = ["m"]\ndepth = [1]' + VARIANT, "depth: Extra inputs"),
        ('models = ["m"]\ndepths = [-1]' + VARIANT, "depths 1: Input should be greater"),
        ('models = ["m"]\nrounds = 1000000' + VARIANT, "from 1 to"),
        ('models = ["m"]' + VARIANT * 2, "same name"),
        ('models = ["m"]' + VARIANT.replace('["true"]', '"a | b"'), "variants 1 command: Input should be a valid list"),
        ('models = ["m"]\nargs = ["-o", "md"]' + VARIANT, "the sweep sets"),
    ],
    ids=lambda value: value[-12:],
)
def test_bad_plans(text, words, tmp_path):
    (tmp_path / "plan.toml").write_text(text, "utf-8-sig")
    result = tilewave("sweep", tmp_path / "plan.toml", "--results", tmp_path / "results")
    assert (result.returncode, result.stderr.count("\n"), words in result.stderr) == (2, 1, True), result.stderr


@pytest.mark.parametrize("crashing", ["old", "new"])
def test_the_gate_fails_a_variant_with_no_results(tmp_path, crashing):
    tilewave(*plan(tmp_path, 'models = ["m"]\ndepths = [2]', **{crashing: "crash"}))
    result = tilewave("compare", tmp_path / "results", "--fail-below", 0.95)
    assert (result.returncode, f"the variant {crashing} has no results" in result.stdout) == (1, True)


def test_a_hang_up_ends_the_job(tmp_path):
    arguments = plan(tmp_path, 'models = ["m"]\ndepths = [2]', old="hang")
    command = ["env", "--default-signal=HUP", sys.executable, "-m", "tilewave", *map(str, arguments)]
    with subprocess.Popen(command) as sweep:
        wait_until((tmp_path / "pid").exists)
        sweep.send_signal(signal.SIGHUP)
    assert sweep.returncode == 128 + signal.SIGHUP  # and so not ended by the signal, with no chance to clean up


def test_a_job_that_a_signal_ends_has_failed(tmp_path):
    job = Job("old", 0, ["sh", "-c", "kill -KILL $$"], {}, "m", 0, 0)
    result = running.run(job, Plan([job], 60, tmp_path))
    assert (result["status"], result["reason"].startswith("it was ended by a signal: Killed")) == ("failed", True)


def run_interrupted(moment, folder):
    """Ctrl-C during the wait for a job, as the `moment`-th C function returns, which is when Python handles signals."""
    job = Job("old", 0, ["sleep", "60"], {}, "m", 0, 0)
    waits, moments, outcomes = [], itertools.count(), []

    def interrupt(frame, event, _):
        if event == "call" and frame.f_code.co_name == "wait":
            waits.append(frame)
        elif event == "return" and frame in waits[:1]:
            sys.setprofile(None)
        elif event == "c_return" and waits and next(moments) == moment:
            raise KeyboardInterrupt

    def run():
        sys.setprofile(interrupt)
        try:
            outcomes.append(running.run(job, Plan([job], 0.02, folder))["status"])
        except KeyboardInterrupt:
            outcomes.append("interrupted")

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(30)
    return outcomes[0] if outcomes else "hung"


def test_an_interrupt_at_any_moment_of_the_wait_ends_the_sweep(tmp_path):
    moment = 0
    while (outcome := run_interrupted(moment, tmp_path)) == "interrupted":
        moment += 1
    assert (outcome, moment > 0) == ("timed out", True)


def test_a_plans_paths_are_kept_or_refused(tmp_path):
    arguments = plan(tmp_path, 'models\xa0= ["modèle\xa01"]')
    text = (tmp_path / "plan.toml").read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "plan.toml").write_text(text, encoding, newline="\r\n")
        assert "modèle\xa01" in tilewave(*arguments, "--dry-run").stdout
    (tmp_path / "plan.toml").write_text(text, "cp1252")
    assert "save it as UTF-8" in tilewave(*arguments, "--dry-run").stderr
