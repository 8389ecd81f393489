"""Opens the folder in which a model's prompts are saved, under a name for all that their KV cache depends on."""

from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path

from tilewave.checkpoints.checkpoint import Checkpoint
from tilewave.engine.kv_cache.block_files import DEFAULT_BYTES, BlockFiles, private_folder
from tilewave.engine.native_runner import NativeRunner
from tilewave.loading.options import LoadOptions


class PromptFiles:
    """It looks at the checkpoints before their weights are read, so that a file which changes meanwhile is no match."""

    def __init__(self, options: LoadOptions, checkpoints: Iterable[Checkpoint | None]) -> None:
        assert options.cache_dir is not None
        self._options = options
        self._folder = private_folder(options.cache_dir)
        self._weights = [checkpoint.identity() for checkpoint in checkpoints if checkpoint]

    def open(self, runner: NativeRunner) -> BlockFiles:
        decoder, caches, size = runner.decoder, runner.caches, self._options.bytes_of("cache_dir_size")
        arithmetic = _source_digest(), decoder.dtype, decoder.layout, decoder.preference
        formats = runner.format.k.name, runner.format.v.name
        layout = caches.block_bytes, [cache.slides for cache in caches.paged.values()], decoder.cache_devices
        identity = repr((self._weights, arithmetic, formats, layout))
        return BlockFiles(self._folder, DEFAULT_BYTES if size is None else size, identity)


def _source_digest() -> str:
    """Any change to tilewave may change the arithmetic, or the order of a block's bytes."""
    return sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))).hexdigest()
