"""Gives a step the images of its chunks."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from tilewave.engine.request import Chunk
from tilewave.layers.batch import Images, Run
from tilewave.runtime.transfers import upload
from tilewave.vision.prompts import offsets


def images_of(chunks: Sequence[Chunk], tokens: int, device: torch.device) -> Images | None:
    """`tokens` counts the padding too. The tower runs for each tile that it has not seen."""
    near = [chunk for chunk in chunks if chunk.request.spans and chunk.request.is_near_image(chunk.start, chunk.end)]
    if not near:
        return None
    tower, runs = near[0].request.spans[0].picture.encoder.tower, []
    firsts = list(accumulate((chunk.end - chunk.start for chunk in chunks), initial=0))
    for sequence, (request, start, end, *_) in enumerate(chunks):
        for span in request.spans:
            if (first := max(span.start, start)) < (last := min(span.end, end)):
                planes = span.picture.embeddings(span.tile)[:, first - span.start : last - span.start]
                rows = slice(firsts[sequence] + first - start, firsts[sequence] + last - start)
                runs.append(Run(rows, sequence, last, planes.to(device)))

    @cache
    def axes(block: int) -> Tensor:
        result = np.zeros((3, tokens), np.int32)
        for (request, start, end, *_), first in zip(chunks, firsts, strict=False):
            result[:, first : first + end - start] = offsets(request.spans, np.arange(start, end) // block * block)
        return upload(result, torch.int32, device)

    return Images(runs, tower.two_way, axes if tower.has_axes else None)
