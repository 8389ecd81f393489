"""What every kind of checkpoint offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch

from tilewave.checkpoints.pooling import UNDECLARED, Pooling
from tilewave.checkpoints.tokenizer import Tokenizer
from tilewave.errors import ModelError, TilewaveError
from tilewave.formats.qtensor import QTensor, Stored
from tilewave.formats.table import Format
from tilewave.ops.rope import Rope
from tilewave.runtime.arguments import integer, number, positive


class TensorInfo(NamedTuple):
    shape: list[int]
    format: Format | None  # None for a type that holds no weights, such as an integer


class GgufRope(NamedTuple):
    """What no key of a GGUF file says about its rotary embedding."""

    mode: str
    yarn: Mapping[str, float] = MappingProxyType({})  # further settings, by transformers' names
    base: float = 10000.0  # of the layers with full attention, where the file has none


class Checkpoint(ABC):
    """Settings and tensors go by transformers' names, whatever the files call them.

    Where GGUF has a key of its own for a setting, an architecture gives both names, and the first that is there counts.
    """

    description: str
    settings: Mapping[str, Any]  # as in config.json
    settings_file: str  # for messages
    is_gguf = False
    invents_prediction_block = False  # whether it makes up one, as it does its other tensors
    has_weight_scales = False  # whether a weight may have a factor of its own beside it
    fp8_activations: bool | None = None  # whether its FP8 weights are meant for those; None if it has no such weights
    assumed: Mapping[str, Any] = MappingProxyType({})  # an architecture's defaults for the settings

    @property
    @abstractmethod
    def tensors(self) -> Mapping[str, TensorInfo]:
        """Every tensor in the files. They are fetched first, if they must be."""

    @abstractmethod
    def read(self, name: str, device: torch.device) -> Stored: ...

    @abstractmethod
    def mapped(self, name: str) -> QTensor:
        """A matrix in ggml's blocks, whose rows are read from its file only when they are touched."""

    @abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    @abstractmethod
    def rename(self, names: Mapping[str, str]) -> None:
        """Give tensors the names that the shared layers ask for.

        Each key is a part of a name in the files. For safetensors, "^" ties it to the name's start.
        """

    def info(self, name: str, shape: list[int]) -> TensorInfo | None:
        """The tensor that an architecture asks for, expecting it to have `shape`."""
        return self.tensors.get(name)

    def scale(self, name: str) -> torch.Tensor | None:
        """What a weight's stored values are multiplied by, on the host: [1 or a stack's matrices, 1 or their rows]."""
        return None

    def input_order(self, name: str) -> torch.Tensor | None:
        """The input that each stored column of a matrix belongs to, on the host, if they are not in order."""
        return None

    def rope(self, head_size: int, length: int, gguf: GgufRope, layer_type: str | None) -> Rope:
        """The rotary embedding at `length` tokens."""
        settings = {**self.assumed, **self.settings, "head_dim": head_size}
        return Rope.from_config(settings, seq_len=length, layer_type=layer_type)

    def preprocessing(self) -> Mapping[str, Any]:
        """Of a vision tower: what preprocessor_config.json says, if there is one."""
        return {}

    def pooling(self) -> Pooling | str:
        """Of a model for embeddings; or the reason why it gives none."""
        return UNDECLARED

    @property
    def lacks_head(self) -> bool:
        """Whether it is a model for embeddings that was saved without the weights for logits."""
        return False

    def files(self) -> Iterable[Path]:
        """Those of its weights and settings."""
        return ()

    def identity(self) -> object:
        """It changes whenever a file does. No program can set a file's time of change back."""
        stats = (path.stat() for path in sorted(self.files()))
        return [(one.st_ino, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in stats] or self.description

    def unused_settings(self) -> list[str]:
        """Those that could change the model's arithmetic, and that nothing has read."""
        return []

    def get(self, *keys: str, default: Any = None) -> Any:
        values = [*map(self._setting, keys), *map(self.assumed.get, keys)]
        value = next((value for value in values if value is not None), default)
        return value.tolist() if isinstance(value, np.ndarray) else value

    def size(self, *keys: str, default: int | None = None, most: int = 2**31, layer: int | None = None) -> int:
        """A count, for which 0 means the `default`. With a `layer`, the file may list one for each."""
        value = self.get(*keys)
        with self.reading_settings():
            if isinstance(value, list) and layer is not None:
                value = value[layer] if layer < len(value) else None
            unset = value is None or (type(value) is int and not value)
            if unset and default is None:
                raise ValueError(f"{self._named(keys)} is missing")
            return integer(self._named(keys), default if unset else value, least=0 if default == 0 else 1, most=most)

    def factor(self, *keys: str, default: float) -> float:
        """A number above 0, or else the `default` itself."""
        with self.reading_settings():
            value = number(self._named(keys), self.get(*keys, default=default))
            return value if value == default else positive(self._named(keys), value)

    def expect(self, key: str, *allowed: Any) -> None:
        """Refuse a setting that changes the arithmetic in a way that tilewave lacks."""
        if (value := self.get(key)) is not None and value not in allowed:
            runs = " or ".join(map(repr, allowed))
            raise ModelError(f"{self.settings_file}: {key} is {value!r:.40}; tilewave runs {runs}")

    def _setting(self, key: str) -> Any:
        return self.settings.get(key)

    def _named(self, keys: tuple[str, ...]) -> str:
        """A setting's key as the file has it."""
        return keys[0]

    @contextmanager
    def reading_settings(self) -> Iterator[None]:
        """Blame the file for whatever goes wrong in this block."""
        try:
            yield
        except ModelError:
            raise
        except (TilewaveError, TypeError, ValueError, AttributeError, LookupError, ArithmeticError) as error:
            raise ModelError(f"{self.settings_file}: {error}") from None
