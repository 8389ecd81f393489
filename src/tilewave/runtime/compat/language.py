"""What a kernel may ask about its own compilation. Triton's answers about the chip are about the live GPU."""

from collections.abc import Callable
from typing import Any

import triton.language as tl

from tilewave.runtime.compat import compiler


def _architecture(_semantic: Any = None) -> tl.constexpr:
    """Such as "gfx1151" or "sm90". In the interpreter it is empty."""
    return tl.constexpr("" if compiler.INTERPRETING else _semantic.builder.options.arch)


def _is_pipelined(_semantic: Any = None) -> tl.constexpr:
    return tl.constexpr(not compiler.INTERPRETING and _semantic.builder.options.num_stages > 1)


def _in_kernels(function: Callable[..., tl.constexpr]) -> Any:
    return function if compiler.INTERPRETING else tl.core.builtin(function)


def _begins(start: str) -> Any:
    return _in_kernels(lambda _semantic=None: tl.constexpr(_architecture(_semantic).value.startswith(start)))


architecture, is_pipelined = _in_kernels(_architecture), _in_kernels(_is_pipelined)
is_nvidia, is_amd, is_rdna = _begins("sm"), _begins("gfx"), _begins("gfx1")
