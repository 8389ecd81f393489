"""A model's tower, which goes to the device when the first image comes, and the images that it has seen lately."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable
from math import prod

import numpy as np
import torch
from torch import Tensor

from tilewave.checkpoints.read_ahead import read_ahead
from tilewave.checkpoints.weights import WeightLoader
from tilewave.runtime.preference import preferring
from tilewave.vision import decoding
from tilewave.vision.tower import Tile, Tower

_REMEMBERED_BYTES = 2**29  # of host memory
_ACTIVATIONS = 8  # of a patch's width, beside two of the MLP's


class Picture:
    """An image in host memory: each tile's pixels until they are needed, and from then on its embeddings."""

    def __init__(self, encoder: "Encoder", digest: bytes, tiles: list[Tile]) -> None:
        self.encoder = encoder
        self.digest = digest
        self.grids = [tile.grid for tile in tiles]
        self.texts = [*(tile.text_before for tile in tiles), encoder.tower.text_after]  # around its tiles
        self.tokens = sum(map(prod, self.grids))
        self._tiles = [torch.from_numpy(np.array(tile.image)) for tile in tiles]
        self.nbytes = max(sum(pixels.nbytes for pixels in self._tiles), self.tokens * encoder.token_bytes)

    def embeddings(self, tile: int) -> Tensor:
        """For the engine's thread."""
        if self._tiles[tile].dtype == torch.uint8:
            self._tiles[tile] = self.encoder.encode(self._tiles[tile]).cpu()
        return self._tiles[tile]


class Encoder:
    def __init__(
        self,
        build: Callable[[WeightLoader], Tower],
        checked: WeightLoader,
        device: torch.device,
        outputs: int,
        step_bytes: int,
    ) -> None:
        """`checked` is on the meta device. A step with an image has no CUDA graph, and so needs `step_bytes` more."""
        self.tower = tower = build(checked)  # for all but encoding
        checked.report_unused_tensors()
        self._build, self._checked, self._device = build, checked, device
        self.checkpoint = checked.checkpoint
        self._loaded: Tower | None = None
        self._pictures: OrderedDict[bytes, Picture] = OrderedDict()  # the least recently used first
        self._remembering = threading.Lock()
        itemsize = checked.dtype.itemsize
        self.token_bytes = tower.planes * outputs * itemsize
        activations = tower.most_patches * (2 * tower.sizes.inner + _ACTIVATIONS * tower.sizes.width) * itemsize
        self.device_bytes = checked.loaded_bytes + max(activations, step_bytes)

    def picture(self, source: object, salt: bytes = b"") -> Picture:
        """Clients with different salts cannot tell by the time that it takes whether another has sent an image."""
        given = decoding.contents(source)
        digest = hashlib.sha256(decoding.digest(given) + salt).digest()
        picture = self._pictures.get(digest)
        if picture is None:
            picture = Picture(
                self, digest, self.tower.tiles(decoding.decoded(given) if isinstance(given, bytes) else given)
            )
        with self._remembering:
            self._pictures[digest] = self._pictures.pop(digest, picture)
            while sum(one.nbytes for one in self._pictures.values()) > _REMEMBERED_BYTES:
                self._pictures.popitem(last=False)
        return picture

    @torch.inference_mode()
    def encode(self, pixels: Tensor) -> Tensor:
        checked, device = self._checked, self._device
        if self._loaded is None:
            with read_ahead(checked.checkpoint, checked.names, device) as read:
                self._loaded = self._build(
                    WeightLoader(
                        checked.checkpoint,
                        device,
                        checked.dtype,
                        layout=checked.layout,
                        preference=checked.preference,
                        read=read,
                    )
                )
        with preferring(checked.preference):
            return self._loaded(pixels.to(device))

    def close(self) -> None:
        self._loaded = None
        self._pictures.clear()
