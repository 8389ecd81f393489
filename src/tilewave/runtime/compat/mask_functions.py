"""Looks inside transformers' mask functions, which are closures. One that is not recognised is built in full."""

from collections.abc import Iterator
from typing import Any

from transformers import masking_utils


def conditions(function: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """The conditions that a mask function joins with `and`: each as the name of its maker, and what that was given."""
    if getattr(function, "__module__", None) != masking_utils.__name__:
        yield "", {}
        return
    maker = function.__qualname__.partition(".")[0]
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    held = dict(zip(function.__code__.co_freevars, cells, strict=True))
    if maker == "and_masks" and "mask_functions" in held:
        for part in held["mask_functions"]:
            yield from conditions(part)
    elif maker == "remap_positions_for_packed_sequence" and "mask_function" in held:  # a shift, which moves no window
        yield from conditions(held["mask_function"])
    else:
        yield maker, held
