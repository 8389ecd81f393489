"""The public calls that write to the paged cache."""

from collections.abc import Sequence

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewave.errors import InvalidValueError
from tilewave.formats.qtensor import Stored, unwrapped
from tilewave.ops.cache import eager
from tilewave.ops.cache.problem import Write, check, check_values
from tilewave.ops.rope.problem import place_table, table_for
from tilewave.ops.rope.spec import Rope
from tilewave.runtime.aliasing import apart_from
from tilewave.runtime.arguments import tensor_or_number
from tilewave.runtime.backends import Backend, Llvm, Torch, Triton
from tilewave.runtime.dispatch import Op
from tilewave.runtime.library import Compiled
from tilewave.runtime.tensor_spec import Tensors

_BACKENDS: list[Backend] = [Triton(f"{__name__}.portable"), Llvm(f"{__name__}.cpu"), Torch(eager.run)]
_WRITE = Op("write_kv", check, _BACKENDS, check_values, any_length=True)
_ROPE_AND_WRITE = Op("rope_and_write_kv", check, _BACKENDS, check_values, any_length=True)


def write_kv(
    k: Tensor,
    v: Tensor | None,
    k_cache: Stored,
    v_cache: Stored | None,
    slots: Tensor,
    *,
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor = 1.0,
    backend: str | None = None,
) -> None:
    """Store k and v [T, Hkv, D] in caches [pages, page_size, Hkv, D], divided by their scales.

    `slots` [T] holds page * page_size + offset, or -1 to skip a token. v and v_cache are None for a latent cache.
    """
    if is_dynamo_compiling():
        _COMPILED_WRITE(k, None, k_cache, None, slots, k_scale, 1.0, backend)
        _write_v_apart(v, v_cache, slots, v_scale, backend)
        return
    k, v = apart_from(k, k_cache, v_cache), apart_from(v, k_cache, v_cache)
    _write(_WRITE, {"k": k, "slots": slots}, v, k_cache, v_cache, None, k_scale, v_scale, backend)


def rope_and_write_kv(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    positions: Tensor,
    spec: Rope,
    k_cache: Stored,
    v_cache: Stored | None,
    slots: Tensor,
    *,
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor = 1.0,
    backend: str | None = None,
) -> Tensor:
    """Rotate q and k, store k and v as `write_kv` does, and return the rotated q. No input changes but the caches."""
    if is_dynamo_compiling():
        place_table(spec, q)
        _write_v_apart(v, v_cache, slots, v_scale, backend)
        return _COMPILED_ROPE_AND_WRITE(q, k, None, positions, spec, k_cache, None, slots, k_scale, 1.0, backend)
    q, k, v = (apart_from(source, k_cache, v_cache) for source in (q, k, v))
    tensors = {"q": q, "k": k, "slots": slots, "positions": positions, "table": table_for(spec, q)}
    return _write(_ROPE_AND_WRITE, tensors, v, k_cache, v_cache, spec, k_scale, v_scale, backend)["out"]


def layer_rope_and_write_kv(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    spec: Rope,
    k_cache: Stored,
    v_cache: Stored,
    slots: Tensor,
    *,
    table: Tensor,
    norms: Sequence[Tensor | None],
    epsilon: float,
    q_latent: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`rope_and_write_kv` for a model's layer: by its `table` of frequencies, after the `norms` of Q, K and V.

    Each head of the result begins with that of `q_latent`, unchanged.
    """
    optional = dict(zip(("q_norm", "k_norm", "v_norm"), norms, strict=True), q_latent=q_latent)
    tensors = {"q": q, "k": k, "slots": slots, "positions": positions, "table": table}
    tensors |= {name: tensor for name, tensor in optional.items() if tensor is not None}
    return _write(_ROPE_AND_WRITE, tensors, v, k_cache, v_cache, spec, 1.0, 1.0, backend, epsilon)["out"]


def _write_v_apart(
    v: Tensor | None, v_cache: Stored | None, slots: Tensor, v_scale: float | Tensor, backend: str | None
) -> None:
    """If one operator writes two inputs that share a storage, as K and V caches often do, Inductor copies one."""
    if (v is None) != (v_cache is None):
        raise InvalidValueError("v and v_cache come together, or are both None for a latent cache")
    if v is not None:
        _COMPILED_WRITE(v, None, v_cache, None, slots, v_scale, 1.0, backend)


def _write(
    op: Op[Write],
    tensors: Tensors,
    v: Tensor | None,
    k_cache: Stored,
    v_cache: Stored | None,
    spec: Rope | None,
    k_scale: float | Tensor,
    v_scale: float | Tensor,
    backend: str | None,
    epsilon: float = 0.0,
) -> Tensors:
    tensors["k_cache"] = unwrapped(k_cache)
    if v is not None:
        tensors["v"] = v
    if v_cache is not None:
        tensors["v_cache"] = unwrapped(v_cache)
    k_scale = tensor_or_number(tensors, "k_scale", k_scale)
    v_scale = tensor_or_number(tensors, "v_scale", v_scale)
    return op(tensors, (spec, k_scale, v_scale, epsilon), backend)


_CACHES = ("k_cache", "v_cache")
_COMPILED_WRITE = Compiled(write_kv, writes=_CACHES)
_COMPILED_ROPE_AND_WRITE = Compiled(rope_and_write_kv, ["out"], lambda q, **_: q.new_empty(q.shape), _CACHES)
