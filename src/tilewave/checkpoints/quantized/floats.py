"""Weights of 8 or 4 bits in floating point."""

from collections.abc import Iterator, Mapping
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from tilewave.checkpoints.quantized.stored import Files, Weight, fields_of
from tilewave.errors import ModelError
from tilewave.formats.qtensor import QTensor, from_codes, over_blocks
from tilewave.formats.table import Format, named
from tilewave.runtime.launch import ceil_div

_CPU = torch.device("cpu")
_FP8, _BY_ROW, _BY_BLOCK, _NVFP4, _MXFP4, _F32 = map(named, ("f8_e4m3", "f8_row", "f8_block", "nvfp4", "mxfp4", "f32"))


def fp8(files: Files, settings: Mapping[str, Any]) -> Iterator[Weight]:
    """With a scale for the tensor, for each row or for each block. Whatever its name, it multiplies."""
    for module in files.modules_with("weight", "F8_E4M3"):
        codes, inverse = f"{module}.weight", f"{module}.weight_scale_inv"
        scales = inverse if inverse in files else f"{module}.weight_scale"
        table, is_shard, _ = module.partition(".shard_")  # which stays in its file, and shares one scale
        scales = f"{table}.weight_scale" if is_shard else scales
        shape, scale_shape = files.shape(codes), files.shape(scales)
        weight = partial(Weight, codes, (codes, scales), shape)
        is_by_row = prod(scale_shape) == 1 or scale_shape in (shape[:1], [shape[0], 1])
        block = [shape[0] // prod(scale_shape), shape[1]] if is_by_row else _block_of(settings)
        if not is_by_row:
            files.expect(scales, *map(ceil_div, shape, block))
        if shape[1] % _BY_ROW.block == 0 and block[1] % _BY_ROW.block == 0 and not is_shard:
            format = _BY_ROW if is_by_row else _BY_BLOCK
            yield weight(format, partial(_fp8_blocks, files, codes, scales, block, format))
        elif is_by_row:
            yield weight(_FP8, partial(_fp8_codes, files, codes), partial(_factors, files, scales))
        else:
            cause = f"FP8 in blocks that are no multiple of {_BY_BLOCK.block} inputs"
            yield weight(_F32, partial(_fp8_values, files, codes, scales, block), unpacked_for=cause)


def nvfp4(files: Files, settings: Mapping[str, Any]) -> Iterator[Weight]:
    """ModelOpt's second scale multiplies, and that of compressed-tensors divides."""
    for part, second, power in (("weight", "weight_scale_2", 1), ("weight_packed", "weight_global_scale", -1)):
        for module in files.modules_with(part, "U8"):
            codes, scales, factor = (f"{module}.{name}" for name in (part, "weight_scale", second))
            rows, columns = files.shape(codes)[0], 2 * files.shape(codes)[1]
            if columns % _NVFP4.block or files.kind(scales) != "F8_E4M3" or prod(files.shape(factor)) != 1:
                raise ModelError(f"{codes} is no NVFP4 weight with a multiple of {_NVFP4.block} inputs")
            read = partial(_nvfp4_codes, files, codes, files.expect(scales, rows, columns // _NVFP4.group))
            scale = partial(_factors, files, factor, power)
            yield Weight(f"{module}.weight", (codes, scales, factor), [rows, columns], _NVFP4, read, scale)


def mxfp4(files: Files, settings: Mapping[str, Any]) -> Iterator[Weight]:
    """As gpt-oss has it: NAME_blocks and NAME_scales."""
    for name in (stored.removesuffix("_blocks") for stored in files if stored.endswith("_blocks")):
        codes, scales = f"{name}_blocks", f"{name}_scales"
        if (
            scales in files
            and files.kind(codes) == files.kind(scales) == "U8"
            and len(shape := files.shape(scales)) > 1
        ):
            read = partial(_mxfp4_codes, files, files.expect(codes, *shape, 16), scales)
            yield Weight(name, (codes, scales), [*shape[:-1], 32 * shape[-1]], _MXFP4, read)


def _block_of(settings: Mapping[str, Any]) -> list[int]:
    groups = (group.get("weights") or {} for group in (settings.get("config_groups") or {}).values())
    named_sizes = [settings.get("weight_block_size"), *(weights.get("block_structure") for weights in groups)]
    block = next(filter(None, named_sizes), None)
    if not isinstance(block, list) or len(block) != 2 or not all(type(size) is int and size > 0 for size in block):
        raise ModelError(f"the FP8 weights have scales for blocks, and config.json gives their size as {block!r:.40}")
    return block


def _factors(files: Files, name: str, power: int = 1) -> Tensor:
    return files.read(name, _CPU).float().view(1, -1) ** power


def _fp8_codes(files: Files, name: str, device: torch.device) -> QTensor:
    codes = files.read(name, device)
    return over_blocks(codes.view(torch.uint8), _FP8, codes.shape)


def _fp8_scales(files: Files, name: str, values: Tensor, block: list[int], width: int) -> Tensor:
    """One for every `width` inputs of each row."""
    (height, inputs), device = values.shape, values.device
    scales = files.read(name, device).float().view(ceil_div(height, block[0]), -1)
    return scales[torch.arange(height, device=device) // block[0]][
        :, torch.arange(0, inputs, width, device=device) // block[1]
    ]


def _fp8_blocks(
    files: Files, codes: str, scales: str, block: list[int], format: Format, device: torch.device
) -> QTensor:
    values = files.read(codes, device).view(torch.uint8)
    return from_codes(values, _fp8_scales(files, scales, values, block, format.block), format)


def _fp8_values(files: Files, codes: str, scales: str, block: list[int], device: torch.device) -> Tensor:
    values = files.read(codes, device).float()
    return values.mul_(_fp8_scales(files, scales, values, block, 1))


def _nvfp4_codes(files: Files, codes: str, scales: str, device: torch.device) -> QTensor:
    return from_codes(fields_of(files.read(codes, device), 4), files.read(scales, device), _NVFP4)


def _mxfp4_codes(files: Files, codes: str, scales: str, device: torch.device) -> QTensor:
    return from_codes(fields_of(files.read(codes, device), 4).flatten(-2), files.read(scales, device), _MXFP4)
