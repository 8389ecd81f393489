"""`sample`: chooses each row's next token, for the engine. It never sorts the vocabulary.

Top-k and min-p become a least logit. Top-p is met by rejection: a token is drawn, and stands if the likelier ones weigh
less than p together. If not, the next is drawn from those alone. That gives transformers' distribution exactly, except
that tokens which tie at a cut all stay.
"""

from torch import Tensor

from tilewave.ops.sample import eager
from tilewave.ops.sample.problem import check
from tilewave.runtime.backends import Backend, Llvm, Torch, Triton
from tilewave.runtime.dispatch import Op

_BACKENDS: list[Backend] = [Triton(f"{__name__}.portable"), Llvm(f"{__name__}.cpu"), Torch(eager.run)]
_SAMPLE = Op("sample", check, _BACKENDS)


def sample(logits: Tensor, settings: Tensor, out: Tensor, *, backend: str | None = None) -> Tensor:
    """Fill int32 `out` [B] from float32 logits [B, vocabulary] and `settings` [B, the fields of `problem.Row`].

    A row with a NaN, with plus infinity or with nothing finite gets `problem.NOT_FINITE`.
    """
    return _SAMPLE({"logits": logits, "settings": settings, "out": out}, None, backend)["out"]
