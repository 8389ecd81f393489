"""Prompts that outlive their process."""

import errno
import os
import random
import shutil
import stat

import pytest
import torch
import transformers
from support import python
from tiny import DELTA_NET, SMALL, random_model

import tilewave as tw
from tilewave.engine.kv_cache import block_files

LAYOUTS = {
    "pages": ("llama", {}),
    "window": ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    "states": ("qwen3_5_text", DELTA_NET),
    "only windows": ("mistral", {"sliding_window": 20}),
}
PROMPT = random.Random(0).choices(range(97), k=300)


def saved(folder, layout="pages", **more):
    kind, settings = LAYOUTS[layout]
    return random_model(folder / "model", transformers.AutoConfig.for_model(kind, **SMALL | settings | more))


def turn(folder, prompt=PROMPT, **options):
    """One process's worth: the reply, and the tokens that it found."""
    usual = {"dtype": "float32", "context": 512, "step_tokens": 64, "cache_dir": folder / "cache"}
    with tw.load(folder / "model", **usual | options) as model:
        return list(map(int, model.generate(prompt, max_new_tokens=20).split())), model.statistics.cached_tokens


def greedy(reference, prompt):
    return reference.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)[0, len(prompt) :].tolist()


def files(folder):
    return sorted((folder / "cache").glob("*/*"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_chat_goes_on_after_a_restart(layout, tmp_path):
    reference = saved(tmp_path, layout)
    reply = greedy(reference, PROMPT)
    assert turn(tmp_path) == (reply, 0)
    again, found = turn(tmp_path)
    assert (again, found >= 288) == (reply, True)
    longer = [*PROMPT, *reply, 1, 2, 3]
    again, found = turn(tmp_path, longer)
    assert (again, found >= 304) == (greedy(reference, longer), True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_damaged_file_is_never_used(layout, tmp_path):
    reply, draw = greedy(saved(tmp_path, layout), PROMPT), random.Random(0)
    turn(tmp_path)
    damages = [
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: data[: len(data) // 2],
        lambda data: bytes(len(data)),
        lambda data: data.replace(b'"version": 1', b'"version": 11'),
        lambda data: b"[]\n",
    ]
    for damage in damages:
        for path in draw.sample(files(tmp_path), len(files(tmp_path)) // 2 + 1):
            path.write_bytes(damage(path.read_bytes()))
        assert turn(tmp_path)[0] == reply
    assert any(turn(tmp_path)[1] >= 288 for _ in range(3))  # a file is replaced once it has been needed


def test_other_weights_and_settings_find_nothing(tmp_path):
    reference = saved(tmp_path, head_dim=32)
    turn(tmp_path)
    for options in ({"k_format": "q8_0"}, {"dtype": "bfloat16"}, {"activation_bits": 8}):
        assert turn(tmp_path, **options)[1] == 0
    assert turn(tmp_path, sequences=2)[1] == 288

    before = {path: path.stat() for path in (tmp_path / "model").iterdir()}
    reference.model.layers[0].self_attn.k_proj.weight.neg_()
    reference.save_pretrained(other := tmp_path / "other", max_shard_size="100KB")
    for path in other.glob("*.safetensors"):  # in place, with the same size and date
        target = shutil.copyfile(path, tmp_path / "model" / path.name)
        os.utime(target, ns=(before[target].st_atime_ns, before[target].st_mtime_ns))
    assert turn(tmp_path) == (greedy(reference, PROMPT), 0)


def test_it_is_bounded_private_and_leaves_other_files_alone(tmp_path):
    saved(tmp_path)
    turn(tmp_path)
    (notes := files(tmp_path)[0].with_name("notes.txt")).write_text("mine")
    for seed in range(1, 4):
        turn(tmp_path, random.Random(seed).choices(range(97), k=300), cache_dir_size="400K")
        assert turn(tmp_path, cache_dir_size="400K")[1] == 288  # which was used more recently than the one before
        assert sum(path.stat().st_size for path in files(tmp_path)) <= 400 * 1024
    assert turn(tmp_path, random.Random(1).choices(range(97), k=300), cache_dir_size="400K")[1] < 288
    assert notes.read_text() == "mine"
    modes = {stat.S_IMODE(path.stat().st_mode) for path in files(tmp_path) if path != notes}
    assert (modes, stat.S_IMODE(notes.parent.stat().st_mode)) == ({0o600}, 0o700)


def test_a_full_disk_harms_nothing(tmp_path, monkeypatch):
    def full(handle, mode):
        os.write(handle, b"a start")
        os.close(handle)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    reply = greedy(saved(tmp_path), PROMPT)
    monkeypatch.setattr(block_files.os, "fdopen", full)
    with pytest.warns(UserWarning, match="prompts are not saved.*No space left"):
        assert turn(tmp_path) == (reply, 0)
    assert files(tmp_path) == []


def test_a_kill_in_mid_write_and_a_rope_that_varies(tmp_path):
    """The kernel kills a process that passes its limit on a file's size. Each process has other hashes of strings."""
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    saved(tmp_path, rope_parameters=rope)
    script = f"""
import resource, signal, sys
import tilewave as tw
with tw.load("{tmp_path}/model", dtype="float32", cache_dir="{tmp_path}/cache") as model:
    print(model.generate({PROMPT}, max_new_tokens=20), model.statistics.cached_tokens, sep="|", flush=True)
    if sys.argv[1:]:
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999))
"""
    killed = python("-c", script, "kill")
    assert (killed.returncode < 0, [path.suffix for path in files(tmp_path)]) == (True, [".part"]), killed.stderr
    reply = killed.stdout.partition("|")[0]
    assert [python("-c", script).stdout.strip("\n") for _ in range(2)] == [f"{reply}|0", f"{reply}|288"]


def test_a_folder_that_cannot_be_made_is_refused(tmp_path):
    saved(tmp_path)
    (tmp_path / "cache").touch()
    with pytest.raises(tw.TilewaveError, match="cannot be made"):
        turn(tmp_path)
