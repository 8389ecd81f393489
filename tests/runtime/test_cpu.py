"""What is particular to the `cpu` back end: its instruction sets, its threads, its cache and its recorded steps."""

import ctypes
import mmap
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from support import python, tilewave

import tilewave as tw
from tilewave.engine.cpu_graphs import CpuGraphs
from tilewave.formats.qtensor import over_blocks
from tilewave.formats.random import random_blocks
from tilewave.formats.table import FORMATS
from tilewave.ops.case import nmse
from tilewave.ops.experts import cases as experts
from tilewave.ops.linear import cases as linear
from tilewave.ops.linear import project
from tilewave.ops.sample import cases as sample
from tilewave.runtime.cpu import isa, tasks
from tilewave.runtime.cpu.recording import Program

CPU = torch.device("cpu")
QWEN = Path(__file__).parents[1] / "models/reference/qwen35/model.gguf"
FUSED = [name for name, format in FORMATS.items() if format.fused]

pytestmark = pytest.mark.skipif(isinstance(isa.host(), str), reason="this machine has no cpu back end")


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    "case", [*linear.on_a_cpu(), *experts.on_a_cpu(), *sample.conformance()], ids=lambda case: f"{case.op}({case.name})"
)
def test_case(case, threads):
    threads(3)
    trial = case.build(CPU)
    assert trial.error(trial.run("cpu")) <= trial.limit


@pytest.mark.skipif(isa.host() == isa.ISAS["neon"], reason="needs x86")
def test_avx2():
    some = "8-bit|paged,float32|q8_0|convolve|route|rms_norm|sample|rwkv7|imrope"
    result = tilewave("check", "-b", "cpu", "-p", some, TILEWAVE_CPU_ISA="avx2")
    assert int(re.search(r"(\d+) passed, 0 failed", result.stdout)[1]) > 100


@pytest.mark.parametrize(
    ("name", "instruction"), [("neon", "sdot"), ("avx2", "vpmaddubsw"), ("avx512-vnni", "vpdpbusd")]
)
def test_every_instruction_set_compiles_to_its_dot_product(name, instruction):
    from tilewave.runtime.cpu import jit

    for format in ("q4_K", "q8_0", "iq3_s"):
        trial = linear.LinearCase(format, 1, rounds=True).build(CPU)
        plan = tw.explain(trial.function, *trial.args, **trial.kwargs, backend="cpu").cpu_plan
        (loop,) = {source.key: source for source in tasks.sources(plan.tasks) if "_one_token" in source.key}.values()
        assert instruction in jit.assembly(loop, isa.ISAS[name])


def test_the_rounding_is_that_of_q8_0():
    """Given those activations the product is exact, so the cases' wide limit hides no other error."""
    x, weight = torch.randn(5, 512, generator=torch.Generator().manual_seed(0)), random_blocks([9, 512], "q4_K", CPU)
    groups = x.double().view(5, -1, 32)
    scales = groups.abs().amax(2, keepdim=True) / 127
    want = ((groups / scales).round() * scales).flatten(1) @ weight.dequantize().double().T
    assert nmse(project(x, [weight], rounds=True), want) < 1e-11
    assert nmse(project(x[:1], [weight], rounds=True), want[:1]) < 1e-11
    assert nmse(tw.linear(x, weight), x.double() @ weight.dequantize().double().T) < 1e-12


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_rounding_hides_no_overflow(poison):
    x = torch.ones(3, 256)
    x[1, 77] = poison
    out = project(x, [random_blocks([9, 256], "q6_K", CPU)], rounds=True)
    assert out.isfinite().all(1).tolist() == [True, False, True]
    assert not out[1].isfinite().any()


@pytest.mark.parametrize("name", FUSED)
def test_nothing_beyond_the_weights_is_read(name):
    """They end at a page that may not be touched, as a file's last tensor can."""
    format = FORMATS[name]
    inputs = 2304 + max(format.block, 64) % 256
    weight = random_blocks([3, inputs], name, CPU)
    size = weight.nbytes + -weight.nbytes % mmap.PAGESIZE
    whole = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    guarded = over_blocks(whole[size - weight.nbytes : size].copy_(weight.to_ggml().flatten()), format, weight.shape)
    for rows, rounds in ((1, True), (2, True), (2, False)):
        x = torch.ones(rows, inputs)
        assert torch.equal(project(x, [guarded], rounds=rounds), project(x, [weight], rounds=rounds))


def test_any_count_of_threads_gives_the_same_bits(threads):
    model, results = tw.load(QWEN, device="cpu", prefix_cache=False), set()
    tokens = random.Random(0).choices(range(60), k=90)
    for count in (1, 2, 7, 33):
        threads(count)
        results.add((model.logits(tokens).numpy().tobytes(), model.generate(tokens[:9], max_new_tokens=20)))
    assert len(results) == 1


@pytest.mark.parametrize("options", [{}, {"k_format": "q4_0", "v_format": "q4_0"}, {"dtype": "bfloat16"}], ids=str)
@pytest.mark.parametrize("name", ["qwen35", "gemma4-e", "gpt-oss"])
def test_a_step_replays_as_one_call_and_changes_nothing(name, options):
    replaying, plain = (tw.load(QWEN.parents[1] / name / "model.gguf", device="cpu", **options) for _ in range(2))
    plain._runner.graphs = None
    prompts = [[1, 2, 3, 4, 5], [9, 8]]
    assert replaying.generate(prompts, max_new_tokens=30) == plain.generate(prompts, max_new_tokens=30)
    recordings = [recording for _, recorded in replaying._runner.graphs._steps.values() for recording in recorded]
    assert {tuple(map(type, recording.parts)) for recording in recordings} == {(Program,)}


def test_a_recording_repeats_every_kind_of_op_on_new_values():
    x, out, graphs = torch.zeros(4, 8), torch.zeros(4, 16), CpuGraphs()

    def step(x):
        shifted = torch.add(x, x.sigmoid(), alpha=3).half().float()
        attended = tw.attention(*[shifted[None, :, None]] * 3, backend="torch")[0, :, 0]
        return torch.cat([attended.cumsum(1) / 2, (shifted * torch.tensor([2.0])).tanh_()], 1)

    with torch.inference_mode():
        graphs.capture("step", lambda: out.copy_(step(x)))
        for seed in range(3):
            x.normal_(generator=torch.Generator().manual_seed(seed))
            graphs.replay("step")
            assert nmse(out, step(x)) < 1e-8


def test_weights_stay_in_the_file(tmp_path):
    path = tmp_path / "model.gguf"
    path.write_bytes(QWEN.read_bytes())
    decoder = tw.load(path, device="cpu")._runner.decoder
    maps = [
        line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines() if str(path) in line
    ]
    for weight in (decoder.embeddings, *decoder.blocks[0].mlp.gate_up.weights):
        assert any(int(first, 16) <= weight._planes["raw"].data_ptr() < int(end, 16) for first, end in maps)


_MULTIPLY = """
import os, torch, tilewave as tw
torch.set_num_threads(2)
weight = tw.quantize(torch.ones(4096, 256), "q8_0")
def multiply():
    assert abs(tw.linear(torch.ones(1, 256), weight, backend="cpu") - 256).max() < 0.1
multiply()
"""


def test_a_forked_child_can_compute():
    script = f"""{_MULTIPLY}
import signal
if not os.fork():
    signal.alarm(20)
    multiply()
    os._exit(int(torch.ones(2**20).sum() != 2**20))
assert os.wait()[1] == 0
multiply()
"""
    result = python("-c", script)
    assert result.returncode == 0, result.stderr


def test_threads_sleep_when_idle_and_ctrl_c_is_heard():
    # A shell's background job begins with SIGINT ignored.
    heeding = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    script = f"{_MULTIPLY}\n{heeding}\nprint(flush=True)\ninput()\nwhile True: multiply()"
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as child:
        child.stdout.readline()
        time.sleep(1)
        assert {psutil.Process(thread.id).status() for thread in psutil.Process(child.pid).threads()} == {"sleeping"}
        print(file=child.stdin, flush=True)
        time.sleep(0.3)
        child.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in child.communicate(timeout=20)[1]


def test_compiled_code_is_kept_and_a_damaged_file_is_replaced(tmp_path):
    def run():
        result = python("-c", _MULTIPLY, XDG_CACHE_HOME=str(tmp_path))
        assert result.returncode == 0, result.stderr
        return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in tmp_path.glob("tilewave/cpu/*")}

    first = run()
    damaged = min(first)
    damaged.write_bytes(first[damaged][1][:-9])
    second = run()
    assert [path for path in first if first[path] != second[path]] == [damaged]
    assert second[damaged][1] == first[damaged][1]


def test_a_team_that_stalls_leaves_a_thread_out_for_a_while(threads, monkeypatch):
    from tilewave.runtime.cpu import team

    threads(4)
    headcount = team._Headcount()
    headcount.count(0.2, 0.01)
    assert headcount.threads() == 4
    headcount.count(0.2, 0.1)
    assert headcount.threads() == 3
    monkeypatch.setattr(team, "_RETRY_SECONDS", 0)
    assert headcount.threads() == 4


def test_another_cpu_keeps_the_torch_back_end(monkeypatch):
    monkeypatch.setenv(isa.CHOICE, "avx2" if isa.host().name == "neon" else "neon")
    report = tw.explain(tw.linear, torch.ones(1, 32), tw.quantize(torch.ones(2, 32), "q8_0"))
    assert report.backend == "torch"
    assert "this processor lacks" in report.declined["cpu"]
    with pytest.raises(tw.TilewaveError, match="this processor lacks"):
        tw.load(QWEN, backend="cpu")
    monkeypatch.setenv(isa.CHOICE, "mmx")
    with pytest.raises(tw.TilewaveError, match="must be one of avx512-vnni, avx2, neon"):
        tw.load(QWEN, device="cpu")


def test_explain_names_the_instruction_set_and_the_tasks():
    report = str(tw.explain(tw.linear, torch.ones(3, 32), tw.quantize(torch.ones(2, 32), "q8_0")))
    assert report.startswith(
        f"linear: cpu back end for {isa.host().name}\n  activations: 1 items; float32\n  linear: 1 items"
    )
