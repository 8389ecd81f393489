"""A C++ kernel's identity: its name and template arguments, which outlive a change of its parameters."""

from functools import lru_cache


@lru_cache(maxsize=4096)
def identify(symbol: str) -> str:
    """`_Z4tileILi64EEvPf` is `tile<64>`. A symbol that is not mangled stays as it is."""
    import pycxxfilt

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
    return signature[name_start:end] or signature
