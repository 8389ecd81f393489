"""Weights of 4 or 8 bits in integers, where each group of a row's inputs has a scale and perhaps a zero point."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewave.checkpoints.quantized.stored import Files, Weight, fields_of
from tilewave.errors import ModelError
from tilewave.formats.qtensor import Stored, from_codes
from tilewave.formats.table import Format, named
from tilewave.runtime.launch import ceil_div

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of each of a word's eight outputs


class Integers(NamedTuple):
    """A weight is (codes - zeros) * scales. All have a row for each output."""

    codes: Tensor
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | int
    groups: Tensor | None = None  # of each input, where the file lists them


class Scheme(NamedTuple):
    shape: list[int]
    bits: int
    groups: int
    is_symmetric: bool
    group_list: str | None = None  # the tensor with each input's group, if those are in activation order


def awq(files: Files, settings: Mapping[str, Any]) -> Iterator[Weight]:
    def read(codes: str, scales: str, zeros: str, device: torch.device) -> Integers:
        def by_output(name: str) -> Tensor:
            return fields_of(files.read(name, device), 4).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1).T

        return Integers(by_output(codes), files.read(scales, device).T, by_output(zeros))

    for module in files.modules_with("qweight", "I32"):
        parts = codes, scales, zeros = tuple(f"{module}.{name}" for name in ("qweight", "scales", "qzeros"))
        (inputs, words), groups = files.shape(codes), files.shape(scales)[0]
        files.expect(scales, groups, 8 * words)
        files.expect(zeros, groups, words)
        scheme = Scheme([8 * words, inputs], 4, groups, False)
        yield _weight(files, module, parts, scheme, partial(read, codes, scales, zeros))


def gptq(files: Files, settings: Mapping[str, Any]) -> Iterator[Weight]:
    """Its first format stores each zero point less 1."""
    less = int(settings.get("checkpoint_format") != "gptq_v2")
    is_reordered = bool(settings.get("desc_act")) and not settings.get("static_groups")

    def read(bits: int, codes: str, scales: str, zeros: str, order: str, device: torch.device) -> Integers:
        points = fields_of(files.read(zeros, device), bits).T.short() + less
        groups = files.read(order, device) if order in files else None
        return Integers(fields_of(files.read(codes, device).T, bits), files.read(scales, device).T, points, groups)

    for module in files.modules_with("qweight", "I32"):
        parts = codes, scales, zeros, order = tuple(f"{module}.{n}" for n in ("qweight", "scales", "qzeros", "g_idx"))
        (words, outputs), groups = files.shape(codes), files.shape(scales)[0]
        bits = _bits(codes, files.shape(zeros)[-1], outputs)
        files.expect(scales, groups, outputs)
        files.expect(zeros, groups, outputs * bits // 32)
        if order in files:
            files.expect(order, words * 32 // bits)
        is_symmetric, listed = bool(settings.get("sym", True)), order if is_reordered else None
        scheme = Scheme([outputs, words * 32 // bits], bits, groups, is_symmetric, listed)
        yield _weight(files, module, parts, scheme, partial(read, bits, codes, scales, zeros, order))


def compressed(files: Files, settings: Mapping[str, Any]) -> Iterator[Weight]:
    """Those of compressed-tensors: packed into words with half their range added, or as plain int8."""

    def read(scheme: Scheme, codes: str, scales: str, zeros: str, order: str, device: torch.device) -> Integers:
        def unsigned(stored: Tensor) -> Tensor:
            return stored.view(torch.uint8) ^ 128 if stored.dtype == torch.int8 else fields_of(stored, scheme.bits)

        outputs, inputs = scheme.shape
        points = 2 ** (scheme.bits - 1) if scheme.is_symmetric else unsigned(files.read(zeros, device).T).T[:outputs]
        factors = files.read(scales, device).reshape(-1, scheme.groups).expand(outputs, -1)
        groups = files.read(order, device) if order in files else None
        return Integers(unsigned(files.read(codes, device))[:, :inputs], factors, points, groups)

    for part, kind in (("weight_packed", "I32"), ("weight", "I8")):
        for module in files.modules_with(part, kind):
            names = part, "weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape"
            parts = codes, scales, zeros, order, size = tuple(f"{module}.{name}" for name in names)
            shape, bits = files.shape(codes), 8
            if kind == "I32":
                inputs = int(files.read(files.expect(size, 2), torch.device("cpu"))[1])
                shape, bits = [shape[0], inputs], _bits(codes, shape[1], inputs)
            groups = 1 if files.shape(scales) in ([], [1], [1, 1]) else files.shape(scales)[-1]
            if files.shape(scales) not in ([], [1], [1, 1]):
                files.expect(scales, shape[0], groups)
            if zeros in files:
                files.expect(zeros, shape[0] if files.kind(zeros) == "I8" else ceil_div(shape[0] * bits, 32), groups)
            scheme = Scheme(shape, bits, groups, zeros not in files, order if order in files else None)
            yield _weight(files, module, parts, scheme, partial(read, scheme, codes, scales, zeros, order))


def _bits(name: str, words: int, numbers: int) -> int:
    for bits in (4, 8):
        if words == ceil_div(numbers * bits, 32):
            return bits
    raise ModelError(f"{name} has about {32 * words / max(numbers, 1):.0f} bits a weight; tilewave reads 4 and 8")


def _weight(
    files: Files, module: str, parts: tuple[str, ...], scheme: Scheme, read: Callable[[torch.device], Integers]
) -> Weight:
    """With a zero point of its own, a code of 4 bits is held as its difference from that, which takes 5."""
    inputs, name = scheme.shape[1], f"{module}.weight"
    if not scheme.groups or inputs % scheme.groups:
        raise ModelError(f"{name} has {inputs} inputs, which are no multiple of its {scheme.groups} groups")
    obstacles = {
        "groups that are no multiple of 32": inputs // scheme.groups % 32 > 0,
        "8 bits with zero points": scheme.bits == 8 and not scheme.is_symmetric,
    }
    if obstacle := next((words for words, is_there in obstacles.items() if is_there), ""):
        return Weight(
            name, parts, scheme.shape, named("f32"), lambda device: _values(read(device)), unpacked_for=obstacle
        )
    format = named("q8_0" if scheme.bits == 8 else "q4_0" if scheme.is_symmetric else "q5_0")
    if not scheme.group_list or scheme.groups == 1:
        return Weight(name, parts, scheme.shape, format, lambda device: _packed(name, read(device), format))
    order = cache(partial(_order_by_group, files, files.expect(scheme.group_list, inputs), scheme.groups))

    def read_in_order(device: torch.device) -> Stored:
        codes, scales, zeros, _ = read(device)
        return _packed(name, Integers(codes[:, order().to(device)], scales, zeros), format)

    return Weight(name, parts, scheme.shape, format, read_in_order, input_order=order)


def _order_by_group(files: Files, name: str, count: int) -> Tensor:
    groups, order = files.read(name, torch.device("cpu")).long().sort(stable=True)
    if not torch.equal(groups, torch.arange(len(groups), device="cpu") // (len(groups) // count)):
        raise ModelError(f"{name} must give each of the {count} groups as many inputs")
    return order.int()


def _in_order(integers: Integers) -> Tensor:
    inputs, groups = integers.codes.shape[1], integers.scales.shape[1]
    return torch.arange(inputs, device=integers.codes.device) // (inputs // groups)


def _values(integers: Integers) -> Tensor:
    codes, scales, zeros, groups = integers
    groups = _in_order(integers) if groups is None else groups.long().clamp(0, scales.shape[1] - 1)
    return (codes.float() - (zeros if isinstance(zeros, int) else zeros[:, groups])) * scales.float()[:, groups]


def _packed(name: str, integers: Integers, format: Format) -> Stored:
    codes, scales, zeros, groups = integers
    by_group = codes.short().unflatten(1, (scales.shape[1], -1))
    levels = (by_group - (zeros if isinstance(zeros, int) else zeros[..., None])).flatten(1)
    half = 2 ** (format.bits - 1)
    if levels.min() < -half or levels.max() >= half:
        raise ModelError(f"{name} has zero points of its own, and config.json says that it is symmetric")
    if groups is not None and not torch.equal(groups.long(), _in_order(integers)):
        raise ModelError(f"{name} has groups in activation order, and config.json says that it has not")
    factors = scales.half().repeat_interleave(by_group.shape[2] // format.block, 1)
    return from_codes((levels + format.zero).to(torch.int8).view(torch.uint8), factors, format)
