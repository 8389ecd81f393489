"""Which files are fetched from a repository."""

from types import SimpleNamespace

import pytest
from huggingface_hub.utils import filter_repo_objects
from tiny import reciter

import tilewave as tw
from tilewave.checkpoints import hub

SHARDS = [f"Q6_K/m[1]-Q6_K-0000{number}-of-00002.gguf" for number in (1, 2)]
COMPANIONS = [f"{kind}-Q4_K_M.gguf" for kind in ("mmproj", "mtp", "dflash", "eagle3", "dspark")]
LOOKALIKES = ["m-IQ4_0.gguf", "m-Q4_0_4_4.gguf", "model-UD-Q4_K_M.gguf"]
FILES = ["config.json", "m-Q8_0.gguf", "m-q4_0.gguf", "model-Q4_K_M.gguf", *SHARDS, *COMPANIONS, *LOOKALIKES]


@pytest.fixture
def repository(tmp_path, monkeypatch):
    state = SimpleNamespace(files=FILES, fetched=[])

    def download(name, allow_patterns):
        state.fetched += filter_repo_objects(state.files, allow_patterns=allow_patterns)
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda name: state.files)
    return state


@pytest.mark.parametrize(("suffix", "file"), [(":Q4_0", "m-q4_0.gguf"), (":q4_k_m", FILES[3]), ("", FILES[3])])
def test_only_the_model_is_fetched(suffix, file, repository, tmp_path):
    reciter(tmp_path / file, "abc")
    assert tw.load(f"someone/m-GGUF{suffix}").generate("a") == "bc"
    assert repository.fetched == [file]


@pytest.mark.parametrize(
    ("files", "quant", "fetched"),
    [(FILES, "Q6_K", SHARDS), ([*COMPANIONS, "m-Q8_0.gguf", *SHARDS], None, ["m-Q8_0.gguf"]), (SHARDS, None, SHARDS)],
)
def test_shards_and_the_choice_with_no_quant(files, quant, fetched, repository, tmp_path):
    assert hub.gguf_file("someone/m", files, quant) == tmp_path / fetched[0]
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

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(tw.TilewaveError, match=r"gated repo\. Your request is awaiting a review"):
        tw.load("someone/m")
