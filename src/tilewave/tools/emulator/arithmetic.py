"""The functions that scalar and vector instructions compute, by their names without `s_` or `v_`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy import float16, float32, float64, int16, int32, int64, ndarray, uint16, uint32, uint64

TYPES: dict[str, Any] = {"b16": uint16, "u16": uint16, "i16": int16, "f16": float16, "b32": uint32, "u32": uint32}
TYPES |= {"i32": int32, "f32": float32, "b64": uint64, "u64": uint64, "i64": int64, "f64": float64}

_LEAST_NORMAL = 2.0**-126


class Operation(NamedTuple):
    sources: tuple[Any, ...]  # their types
    function: Callable[..., ndarray]


def fused(a: ndarray, b: ndarray, c: ndarray) -> ndarray:
    return (a.astype(float64) * b + c).astype(c.dtype)


def bit_field(a: ndarray, offset: ndarray, width: ndarray) -> ndarray:
    """Its top bit is extended if `a` is signed."""
    spare = (32 - (width & 31)).astype(a.dtype)
    return np.where(spare == 32, 0, a >> (offset & 31).astype(a.dtype) << (spare & 31) >> (spare & 31))


def _shift(a: ndarray, count: ndarray) -> ndarray:
    return (count & (8 * a.itemsize - 1)).astype(a.dtype)


def _flushed(a: ndarray) -> ndarray:
    """Transcendental instructions take a float32 below the normal range for 0."""
    return np.where(np.abs(a) < _LEAST_NORMAL, a * 0, a) if a.dtype == float32 else a


def _transcendental(function: Callable[[ndarray], ndarray]) -> Callable[[ndarray], ndarray]:
    return lambda a: _flushed(function(_flushed(a).astype(float64)).astype(a.dtype))


def _convert(dtype: Any, a: ndarray) -> ndarray:
    if a.dtype.kind == "f" and np.dtype(dtype).kind != "f":
        a = np.nan_to_num(a.astype(float64)).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return a.astype(dtype)


def _quotient(estimate: ndarray, divisor: ndarray, dividend: ndarray) -> ndarray:
    """The end of a division. `v_div_scale` scales nothing here, so operands that need it get the exact quotient."""
    exact = dividend / divisor
    sizes = np.abs(np.broadcast_arrays(exact, divisor, dividend))
    return np.where(((sizes > 2.0**-100) & (sizes < 2.0**100)).all(0), np.copysign(estimate, exact), exact)


def _joined(high: ndarray, low: ndarray) -> ndarray:
    return high.astype(uint64) << 32 | low


def _permute(a: ndarray, b: ndarray, selector: ndarray) -> ndarray:
    """A selector's byte picks one of the eight bytes; from 8, a half's sign; 12 gives zeros, and more gives ones."""
    both, result = _joined(a, b), np.zeros((1, 1), uint32)
    for shift in range(0, 32, 8):
        choice = selector >> shift & 255
        byte = both >> 8 * (choice & 7) & 255
        if choice.max() >= 8:
            sign = (both >> 16 * (choice & 3) + 15 & 1) * 255
            byte = np.where(choice < 8, byte, np.where(choice < 12, sign, (choice > 12) * uint64(255)))
        result = result | byte.astype(uint32) << shift
    return result


def _leading_zeros(a: ndarray) -> ndarray:
    return np.where(a == 0, -1, 32 - np.frexp(a.astype(float64))[1]).astype(int32)


def _count_ones(a: ndarray) -> ndarray:
    return np.unpackbits(np.ascontiguousarray(a)[:, :, None].view(np.uint8), axis=2).sum(2, dtype=uint32)


def _reversed_bits(a: ndarray) -> ndarray:
    bits = np.unpackbits(np.ascontiguousarray(a)[:, :, None].view(np.uint8), axis=2, bitorder="little")
    return np.packbits(bits[:, :, ::-1], axis=2, bitorder="little").view(uint32)[:, :, 0]


def _low24(a: ndarray) -> ndarray:
    return a << 8 >> 8


def _high_product(a: ndarray, b: ndarray) -> ndarray:
    return (a.astype(f"{a.dtype.kind}8") * b >> 32).astype(a.dtype)


def _pack(low: ndarray, high: ndarray) -> ndarray:
    return low.view(uint16) | high.view(uint16).astype(uint32) << 16


def _byte(index: int, a: ndarray) -> ndarray:
    return (a >> 8 * index & 255).astype(float32)


_max, _min = np.fmax, np.fmin

# The end of the name gives the type of these sources. Each has its count of them.
_OF_ONE_TYPE: dict[str, tuple[int, Callable[..., ndarray]]] = {
    "mov": (1, lambda a: a),
    "not": (1, np.invert),
    "abs": (1, np.abs),
    "add": (2, np.add),
    "sub": (2, np.subtract),
    "subrev": (2, lambda a, b: b - a),
    "mul": (2, np.multiply),
    "mul_lo": (2, np.multiply),
    "mul_hi": (2, _high_product),
    "mad": (3, lambda a, b, c: a * b + c),
    **dict.fromkeys(["fma", "fmac", "fmaak", "fmamk", "div_fmas"], (3, fused)),
    "div_fixup": (3, _quotient),
    "max": (2, _max),
    "min": (2, _min),
    "max3": (3, lambda a, b, c: _max(_max(a, b), c)),
    "min3": (3, lambda a, b, c: _min(_min(a, b), c)),
    "maxmin": (3, lambda a, b, c: _min(_max(a, b), c)),
    "minmax": (3, lambda a, b, c: _max(_min(a, b), c)),
    "med3": (3, lambda a, b, c: _max(_min(a, b), _min(_max(a, b), c))),
    "maximum": (2, np.maximum),
    "minimum": (2, np.minimum),
    "and": (2, np.bitwise_and),
    "or": (2, np.bitwise_or),
    "xor": (2, np.bitwise_xor),
    "nor": (2, lambda a, b: ~(a | b)),
    "nand": (2, lambda a, b: ~(a & b)),
    "xnor": (2, lambda a, b: ~(a ^ b)),
    "and_not1": (2, lambda a, b: a & ~b),
    "or_not1": (2, lambda a, b: a | ~b),
    "add3": (3, lambda a, b, c: a + b + c),
    "or3": (3, lambda a, b, c: a | b | c),
    "xor3": (3, lambda a, b, c: a ^ b ^ c),
    "xad": (3, lambda a, b, c: (a ^ b) + c),
    "and_or": (3, lambda a, b, c: a & b | c),
    "bfi": (3, lambda a, b, c: a & b | ~a & c),
    "bfe": (3, bit_field),
    "add_lshl": (3, lambda a, b, c: a + b << _shift(a, c)),
    "lshl_or": (3, lambda a, b, c: a << _shift(a, b) | c),
    "ceil": (1, np.ceil),
    "floor": (1, np.floor),
    "trunc": (1, np.trunc),
    "rndne": (1, np.rint),
    "fract": (1, lambda a: np.minimum(a - np.floor(a), 1 - np.finfo(a.dtype).epsneg)),
    "exp": (1, _transcendental(np.exp2)),
    "log": (1, _transcendental(np.log2)),
    "rcp": (1, _transcendental(np.reciprocal)),
    "rcp_iflag": (1, _transcendental(np.reciprocal)),
    "sqrt": (1, _transcendental(np.sqrt)),
    "rsq": (1, _transcendental(lambda a: 1 / np.sqrt(a))),
    "sin": (1, _transcendental(lambda a: np.sin(2 * np.pi * a))),
    "cos": (1, _transcendental(lambda a: np.cos(2 * np.pi * a))),
}
_SHIFTS = {"lshl": np.left_shift, "lshr": np.right_shift, "ashr": np.right_shift}

_OTHERS: dict[str, tuple[str, Callable[..., ndarray]]] = {
    "movk_i32": ("i16", lambda a: a.astype(int32)),
    "sext_i32_i8": ("i32", lambda a: a << 24 >> 24),
    "sext_i32_i16": ("i16", lambda a: a.astype(int32)),
    "cvt_hi_f32_f16": ("u32", lambda a: (a >> 16).astype(uint16).view(float16).astype(float32)),
    **{f"cvt_f32_ubyte{index}": ("u32", partial(_byte, index)) for index in range(4)},
    "ldexp_f32": ("f32 i32", np.ldexp),
    "frexp_mant_f32": ("f32", lambda a: np.frexp(a)[0]),
    "frexp_exp_i32_f32": ("f32", lambda a: np.frexp(a)[1]),
    "mul_u32_u24": ("u32 u32", lambda a, b: _low24(a) * _low24(b)),
    "mul_i32_i24": ("i32 i32", lambda a, b: _low24(a) * _low24(b)),
    "mul_hi_u32_u24": ("u32 u32", lambda a, b: _high_product(_low24(a), _low24(b))),
    "mul_hi_i32_i24": ("i32 i32", lambda a, b: _high_product(_low24(a), _low24(b))),
    "mad_u32_u24": ("u32 u32 u32", lambda a, b, c: _low24(a) * _low24(b) + c),
    "mad_i32_i24": ("i32 i32 i32", lambda a, b, c: _low24(a) * _low24(b) + c),
    "mad_u32_u16": ("u16 u16 u32", lambda a, b, c: a.astype(uint32) * b + c),
    "mad_i32_i16": ("i16 i16 i32", lambda a, b, c: a.astype(int32) * b + c),
    "mad_legacy_u16": ("u16 u16 u16", lambda a, b, c: a * b + c),
    "lshl_add_u32": ("u32 u32 u32", lambda a, b, c: (a << _shift(a, b)) + c),
    "lshl_add_u64": ("u64 u32 u64", lambda a, b, c: (a << _shift(a, b)) + c),
    "alignbit_b32": ("u32 u32 u32", lambda a, b, c: (_joined(a, b) >> (c & 31)).astype(uint32)),
    "perm_b32": ("u32 u32 u32", _permute),
    "bfm_b32": ("u32 u32", lambda a, b: (1 << (a & 31)) - 1 << (b & 31)),
    "bfrev_b32": ("u32", _reversed_bits),
    "brev_b32": ("u32", _reversed_bits),
    "clz_i32_u32": ("u32", _leading_zeros),
    "cls_i32": ("i32", lambda a: _leading_zeros(a ^ a >> 31)),
    "bcnt_u32_b32": ("u32 u32", lambda a, b: _count_ones(a) + b),
    "pack_b32_f16": ("f16 f16", _pack),
    "pack_ll_b32_b16": ("u16 u16", _pack),
    "pack_lh_b32_b16": ("u32 u32", lambda a, b: a & 0xFFFF | b & 0xFFFF0000),
    "pack_hl_b32_b16": ("u32 u32", lambda a, b: a >> 16 | b << 16),
    "pack_hh_b32_b16": ("u32 u32", lambda a, b: a >> 16 | b & 0xFFFF0000),
}


def operation(name: str) -> Operation | None:
    if name in _OTHERS:
        sources, function = _OTHERS[name]
        return Operation(tuple(map(TYPES.get, sources.split())), function)
    stem, _, suffix = name.rpartition("_")
    if (dtype := TYPES.get(suffix)) is None:
        return None
    if stem in _OF_ONE_TYPE:
        count, function = _OF_ONE_TYPE[stem]
        return Operation((dtype,) * count, function)
    if stem.startswith("cvt_") and stem[4:] in TYPES:
        return Operation((dtype,), partial(_convert, TYPES[stem[4:]]))
    if shift := _SHIFTS.get(stem.removesuffix("rev")):
        if stem.endswith("rev"):
            return Operation((uint16, dtype), lambda count, a: shift(a, _shift(a, count)))
        return Operation((dtype, uint16), lambda a, count: shift(a, _shift(a, count)))
    return None


def clamped(name: str) -> Operation | None:
    """With `clamp`, a sum of integers saturates, and a float stays between 0 and 1."""
    plain = operation(name)
    if plain and name.endswith(("_f16", "_f32")):
        return plain._replace(function=lambda *values: _min(_max(plain.function(*values), 0), 1))
    if plain and name[:4] in ("add_", "sub_") and name[4:] in ("u16", "i16", "u32", "i32"):
        limits = np.iinfo(plain.sources[0])
        return plain._replace(
            function=lambda a, b: plain.function(a.astype(int64), b).clip(limits.min, limits.max).astype(a.dtype)
        )
    return None


def _differs(a: ndarray, b: ndarray) -> ndarray:
    return (a < b) | (a > b)


def _in_class(a: ndarray, classes: ndarray) -> ndarray:
    """From bit 2, the bits run from minus infinity through normal, subnormal and zero, and back up."""
    size, info = np.abs(a), np.finfo(a.dtype)
    rank = (size > 0).astype(int) + (size >= info.smallest_normal) + (size == np.inf)
    quiet = a.view(f"u{a.itemsize}") >> info.nmant - 1 & 1
    return classes >> np.where(np.isnan(a), quiet, np.where(np.signbit(a), 5 - rank, 6 + rank)) & 1 != 0


def _negation(test: Callable[..., ndarray]) -> Callable[..., ndarray]:
    return lambda a, b: ~test(a, b)


_TESTS: dict[str, Callable[..., ndarray]] = {"eq": np.equal, "lt": np.less, "le": np.less_equal, "lg": _differs}
_TESTS |= {"gt": np.greater, "ge": np.greater_equal}
_TESTS |= {f"n{name}": _negation(test) for name, test in _TESTS.items()}
_TESTS |= {"ne": np.not_equal, "u": lambda a, b: np.isnan(a) | np.isnan(b)}
_TESTS |= {"o": _negation(_TESTS["u"])}


def comparison(test: str, suffix: str) -> Operation | None:
    if (dtype := TYPES.get(suffix)) is None:
        return None
    if test == "class":
        return Operation((dtype, uint16), _in_class)
    return Operation((dtype, dtype), _TESTS[test]) if test in _TESTS else None
