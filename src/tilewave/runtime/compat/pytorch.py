"""PyTorch's private names, but for Inductor's. Most are shortcuts, each a few microseconds of every call."""

from collections.abc import Callable, Sequence
from functools import cache
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tilewave.runtime.compat import private_names

TESTED = "2.11 to 2.13"

F = TypeVar("F", bound=Callable[..., Any])


def _private_or(name: str, public: Callable[..., Any]) -> Callable[..., Any]:
    try:
        return attrgetter(name)(torch)
    except AttributeError:
        return public


empty_on_current_device = _private_or(
    "_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
current_device = _private_or("_C._cuda_getDevice", torch.cuda.current_device)
current_stream = _private_or("_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)
empty_pinned_cache = _private_or("_C._host_emptyCache", lambda: torch.accelerator.empty_host_cache())

# The public route answers only when a GPU is usable, and the doctor asks when none is.
_architectures = _private_or("_C._cuda_getArchFlags", lambda: " ".join(torch.cuda.get_arch_list()))


def built_architectures() -> list[str]:
    return (_architectures() or "").split()


def assume_constant_result(function: F) -> F:
    """`torch.compiler.assume_constant_result`, which takes seconds to import what it needs."""
    if torch.__version__ >= "2.14":
        return torch.compiler.assume_constant_result(function)
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


class ValuelessTensor(torch.Tensor):
    """A tensor with no storage. An operator that reads one gets what `values_now` gives."""

    def __new__(cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Any:
        with private_names("PyTorch", torch.__version__, TESTED):
            return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with private_names("PyTorch", torch.__version__, TESTED):
            from torch.utils._pytree import tree_map_only

        args, kwargs = tree_map_only(cls, cls.values_now, (args, kwargs or {}))
        return operator(*args, **kwargs)

    def values_now(self) -> torch.Tensor:
        raise NotImplementedError


class Interceptor(TorchDispatchMode):
    """In its block, `handle` is given every operator in place of PyTorch. One that is made of others is taken apart.

    The operators that `handle` calls go to PyTorch, unless it enters the interceptor again.
    """

    def __init__(self, handle: Callable[["Interceptor", Any, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()
        self._handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would spend seconds importing it

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _is_composite(operator):
            return self._handle(self, operator, args, kwargs or {})
        with self:
            return operator._op_dk(_COMPOSITE, *args, **kwargs or {})


_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd


@cache
def _is_composite(operator: Any) -> bool:
    return operator.has_kernel_for_dispatch_key(_COMPOSITE)


@cache
def describe_operator(operator: Any) -> tuple[str, bool]:
    """Its name without the overload, and whether it only makes views."""
    name = operator.overloadpacket.__name__
    return name, operator.is_view or name == "_unsafe_view"
