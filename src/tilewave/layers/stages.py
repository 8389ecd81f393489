"""A stage is a run of layers on one device, with their KV cache there too."""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tilewave.layers.batch import Batch, Commit, Pages
from tilewave.runtime.crossing import cross


class Stage(NamedTuple):
    first_layer: int
    device: torch.device


def device_of(stages: Sequence[Stage], layer: int) -> torch.device:
    return next(stage.device for stage in reversed(stages) if stage.first_layer <= layer)


def enter(stage: Stage, x: Tensor, before: Batch, whole: Batch, *, is_last: bool) -> tuple[Tensor, Batch]:
    """The hidden states and the batch for a stage. `whole` is the step's own batch, which the last stage has."""
    carried = list(before.carried.items())
    given = {} if is_last else _tensors_of(whole)
    x, *copies = cross([x, *(tensor for _, tensor in carried), *given.values()], stage.device)
    batch = whole
    if not is_last:
        copied = dict(zip(given, copies[len(carried) :], strict=True))
        pages = {kind: Pages(*(copied.pop(f"{kind}.{name}") for name in Pages._fields)) for kind in _PAGES}
        batch = replace(whole, **copied, **pages, schedules={}, carried={}, commits=[])  # type: ignore[arg-type]
        if whole.kept is not None:
            whole.commits.append(partial(_commit, batch.commits, stage.device))
    batch.carried.update(zip((name for name, _ in carried), copies, strict=False))
    return x, batch


_PAGES = ("pages", "window_pages")


def _tensors_of(batch: Batch) -> dict[str, Tensor]:
    values = {field.name: getattr(batch, field.name) for field in fields(batch)}
    values |= {f"{kind}.{name}": tensor for kind in _PAGES for name, tensor in values[kind]._asdict().items()}
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}


def _commit(commits: Sequence[Commit], device: torch.device, *, kept: Tensor | None) -> Tensor:
    assert kept is not None
    if commits:
        (there,) = cross([kept], device)
        for commit in commits:
            commit(kept=there)
        cross([], kept.device)
    return kept
