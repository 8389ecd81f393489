"""`sparse_attention`: each query reads only the tokens of the KV cache that are listed for it."""

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewave.formats.qtensor import Stored, unwrapped
from tilewave.ops.sparse import eager
from tilewave.ops.sparse.problem import check, check_values
from tilewave.runtime.backends import Backend, Llvm, Torch, Triton
from tilewave.runtime.dispatch import Op
from tilewave.runtime.library import Compiled

_BACKENDS: list[Backend] = [Triton(f"{__name__}.portable"), Llvm(f"{__name__}.cpu"), Torch(eager.run)]
_SPARSE = Op("sparse_attention", check, _BACKENDS, check_values)


def sparse_attention(
    q: Tensor,
    k_cache: Stored,
    v_cache: Stored,
    slots: Tensor,
    *,
    scale: float | None = None,
    backend: str | None = None,
) -> Tensor:
    """q [T, H, D] over caches [pages, page_size, Hkv, D or Dv] -> [T, H, Dv].

    `slots` [T, K] lists each query's tokens as `write_kv` names them, in any order. -1 stands for none.
    """
    if is_dynamo_compiling():
        return _COMPILED(q, k_cache, v_cache, slots, scale, backend)
    tensors = {"q": q, "k_cache": unwrapped(k_cache), "v_cache": unwrapped(v_cache), "slots": slots}
    return _SPARSE(tensors, scale, backend)["out"]


_COMPILED = Compiled(sparse_attention, ["out"], lambda q, v_cache, **_: q.new_empty(*q.shape[:2], v_cache.shape[3]))
