"""Which files are fetched from a repository."""

import threading
import time
from types import SimpleNamespace

import pytest
from tiny import reciter

import tilewave as tw
from tilewave.checkpoints import hub

SHARDS = [f"Q6_K/m[1]-Q6_K-0000{number}-of-00002.gguf" for number in (1, 2)]
COMPANIONS = [f"{kind}-Q4_K_M.gguf" for kind in ("mmproj", "mtp", "dflash", "eagle3", "dspark")]
LOOKALIKES = ["m-IQ4_0.gguf", "m-Q4_0_4_4.gguf", "model-UD-Q4_K_M.gguf"]
FILES = ["config.json", "m-Q8_0.gguf", "m-q4_0.gguf", "model-Q4_K_M.gguf", *SHARDS, *COMPANIONS, *LOOKALIKES]


@pytest.fixture
def repository(tmp_path, monkeypatch):
    state = SimpleNamespace(files=FILES, fetched=[], written={})

    def download(name, file):
        state.fetched.append(file)
        if file in state.written:
            state.written[file](tmp_path / file)
        return tmp_path / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, allow_patterns, local_files_only: tmp_path)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda name: state.files)
    return state


@pytest.mark.parametrize(("suffix", "file"), [(":Q4_0", "m-q4_0.gguf"), (":q4_k_m", FILES[3]), ("", FILES[3])])
def test_only_the_model_is_fetched(suffix, file, repository, tmp_path):
    reciter(tmp_path / file, "abc")
    assert tw.load(f"someone/m-GGUF{suffix}", draft=None, mmproj=False).generate("a") == "bc"
    assert repository.fetched == [file]


def test_its_draft_and_its_tower_are_fetched_too(repository):
    repository.written = dict.fromkeys((FILES[3], "mtp-Q4_K_M.gguf"), lambda path: reciter(path, "abcdefg"))
    model = tw.load("someone/m-GGUF", draft_tokens=2)
    assert (model.generate("a"), repository.fetched) == ("bcdefg", [FILES[3], "mtp-Q4_K_M.gguf", "mmproj-Q4_K_M.gguf"])
    assert model.statistics.accepted_tokens > 0


@pytest.mark.parametrize(
    ("files", "quant", "fetched"),
    [(FILES, "Q6_K", SHARDS), ([*COMPANIONS, "m-Q8_0.gguf", *SHARDS], None, ["m-Q8_0.gguf"]), (SHARDS, None, SHARDS)],
)
def test_shards_and_the_choice_with_no_quant(files, quant, fetched, repository, tmp_path):
    repository.files = files
    assert hub.Repository("someone/m").gguf_file(quant) == tmp_path / fetched[0]
    assert repository.fetched == fetched


def test_a_companion_never_stands_in(repository):
    repository.files = [*COMPANIONS, "m-Q2_K.gguf", "m-Q3_K.gguf"]
    for source in ("someone/m:Q4_K_M", "someone/m"):
        with pytest.raises(tw.TilewaveError, match=r"ends in Q4_K_M.*; it has Q2_K, Q3_K$"):
            tw.load(source)
    assert repository.fetched == []


def test_what_was_fetched_before_loads_out_of_reach(repository, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda name: 1 / 0)
    reciter(tmp_path / "m-q4_0.gguf", "abc")
    assert tw.load("someone/m:Q4_0").generate("a") == "bc"


def test_a_gate_gives_its_reason(repository, monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError("403 Client Error.\n\nCannot access gated repo.\nYour request is awaiting a review.")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    with pytest.raises(tw.TilewaveError, match=r"gated repo\. Your request is awaiting a review"):
        tw.load("someone/m")


def test_what_was_fetched_before_loads_while_the_hub_is_silent(repository, monkeypatch, tmp_path):
    answer = threading.Event()
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda name: answer.wait(60) and FILES)
    reciter(tmp_path / "m-q4_0.gguf", "abc")
    assert tw.load("someone/m:Q4_0").generate("a") == "bc"
    assert repository.fetched == []
    answer.set()


def test_a_slow_hub_is_waited_for_if_the_file_is_not_here(repository, monkeypatch, tmp_path):
    monkeypatch.setattr(hub, "_BRIEF_SECONDS", 0)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda name: time.sleep(0.2) or FILES)
    (tmp_path / "Q6_K").mkdir()
    (tmp_path / SHARDS[0]).touch()  # as after a download that broke off
    for quant in ("Q8_0", "Q6_K"):
        hub.Repository("someone/m").gguf_file(quant)
    assert repository.fetched == ["m-Q8_0.gguf", *SHARDS]


def test_a_hub_that_fails_is_not_taken_for_an_empty_repository(repository, monkeypatch):
    def unavailable(name):
        raise OSError("503 Service Unavailable")

    monkeypatch.setattr("huggingface_hub.list_repo_files", unavailable)
    with pytest.raises(tw.TilewaveError, match="did not serve it: 503"):
        tw.load("someone/m:Q4_K_M")


def test_an_adapter_in_a_repository_is_refused(repository):
    repository.files = ["config.json", "model.safetensors", "adapter_config.json"]
    with pytest.raises(tw.TilewaveError, match="has an adapter"):
        tw.load("someone/m")
    assert repository.fetched == ["config.json"]


def test_files_of_two_revisions_are_not_mixed(repository, monkeypatch, tmp_path):
    revisions = iter("ab")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file: tmp_path / next(revisions) / file)
    with pytest.raises(tw.TilewaveError, match="changed on Hugging Face"):
        tw.load("someone/m:Q6_K")
