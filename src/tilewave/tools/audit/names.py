"""A C++ kernel's identity: its name and template arguments, which outlive a change of its parameters."""

import re
from functools import lru_cache

_STATIC = re.compile(r"^__nv_static_\d+__\w+?_(?=_Z)")  # the same hash, before a static kernel under -rdc


@lru_cache(maxsize=4096)
def identify(symbol: str) -> str:
    """`_Z4tileILi64EEvPf` is `tile<64>`. A symbol that is not mangled stays as it is."""
    import pycxxfilt

    symbol = _STATIC.sub("", symbol)
    try:
        signature = pycxxfilt.itanium_demangle(symbol.partition(".")[0]) if symbol.startswith("_Z") else None
    except ValueError:
        signature = None
    if not signature:
        return symbol
    start, end, parentheses, angles = 0, len(signature), 0, 0
    name_start = 0
    for index, character in enumerate(signature):
        if parentheses == angles == 0:
            if character == " ":
                start = index + 1  # what came before was the return type
            elif character == "(":
                name_start, end = start, index  # the last such parenthesis opens the parameters
        parentheses += (character == "(") - (character == ")")
        if parentheses == 0:
            angles = max(0, angles + (character == "<") - (character == ">"))
    return without_hash(signature[name_start:end] or signature)


def without_hash(name: str) -> str:
    """nvcc puts a static function in a namespace that is named after a hash of its file's path."""
    return re.sub(r"\b_INTERNAL_\w+::", "", name)
