"""Checks for the arguments that are not tensors, and for tensor contents under TILEWAVE_DEBUG=1."""

import math
import warnings
from numbers import Integral, Real

import torch

from tilewave.errors import FallbackWarning, InvalidTypeError, InvalidValueError
from tilewave.runtime.compat.python import environment_variable
from tilewave.runtime.tracing import Size

_debug_variable = environment_variable("TILEWAVE_DEBUG")


def number(name: str, value: object, *, least: float = -math.inf, most: float = math.inf) -> float:
    if not isinstance(value, Real):
        raise InvalidTypeError(f"{name} is {type(value).__name__}; it must be a number")
    if not -math.inf < float(value) < math.inf:
        raise InvalidValueError(f"{name} is {value}; it must be finite")
    if not least <= float(value) <= most:
        bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InvalidValueError(f"{name} is {value}; it must be {bounds}")
    return float(value)


def positive(name: str, value: object) -> float:
    result = number(name, value)
    if result <= 0:
        raise InvalidValueError(f"{name} is {value}; it must be above 0")
    return result


def integer(name: str, value: object, *, least: float = -math.inf, most: float = math.inf) -> int:
    if type(value) is Size and least <= value <= most:  # converting it would tie the trace to this value
        return value  # type: ignore[return-value]
    if not isinstance(value, Integral):
        raise InvalidTypeError(f"{name} is {type(value).__name__}; it must be an integer")
    number(name, value, least=least, most=most)
    return int(value)


def device(name: str | torch.device | None) -> torch.device:
    """The named device, or else the GPU if there is one."""
    if name is None:
        if torch.cuda.is_available():
            return torch.device("cuda", torch.cuda.current_device())
        other = torch.accelerator.current_accelerator(check_available=True)
        name = other or "cpu"
        if other:
            message = f"tilewave is untried on {other.type} devices, and has no kernels for them"
            warnings.warn(f"{message}; the device cpu avoids this one", FallbackWarning, stacklevel=1)
    try:
        return torch.empty(0, device=name).device
    except Exception as error:  # each absent kind of device fails in its own way
        raise InvalidValueError(f"device is {name!r}, which PyTorch cannot use: {str(error).splitlines()[0]}") from None


def tensor_or_number(tensors: dict[str, torch.Tensor], name: str, factor: float | torch.Tensor) -> float:
    """A factor that may be either: a tensor joins the call's tensors and leaves 1 in its place."""
    if type(factor) is not float and isinstance(factor, torch.Tensor):  # the first test is ten times faster
        tensors[name] = factor
        return 1.0
    return factor


def debugging() -> bool:
    """Whether to check values that live on the device, at the price of waiting for it."""
    return _debug_variable() not in ("", "0")


def within(name: str, values: torch.Tensor, least: int, most: int) -> None:
    wrong = values[(values < least) | (values > most)]
    if wrong.numel():
        raise InvalidValueError(f"{name} holds {int(wrong[0])}; its values must be from {least} to {most}")
