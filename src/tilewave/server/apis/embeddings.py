"""OpenAI's embeddings."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from torch.nn.functional import normalize

from tilewave.server.apis.api import Api, Json
from tilewave.server.apis.fields import Listed, Record
from tilewave.server.errors import bad
from tilewave.server.jobs import Jobs
from tilewave.server.queries import Query
from tilewave.server.replies import Reply, Usage

MAX_INPUTS = 2048


def _as_list(given: Any) -> Any:
    is_one = isinstance(given, str) or (isinstance(given, list) and given and isinstance(given[0], int))
    return [given] if is_one else given


class Body(Record):
    input: Annotated[Listed[Any], Field(min_length=1, max_length=MAX_INPUTS), BeforeValidator(_as_list)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)


class Embeddings(Api):
    def __init__(self, body: Json, model: str, jobs: Jobs) -> None:
        self._given = Body.model_validate(body)
        if not all(isinstance(text, str | list) for text in self._given.input):
            raise bad("input", "it must be a text or a list of token ids, or a list of those")
        self._model = model
        self.query = Query(prompts=self._given.input, embeds=True)

    def whole(self, replies: Sequence[Reply], usage: Usage) -> Json:
        data = [{"object": "embedding", "index": reply.index, "embedding": self._vector(reply)} for reply in replies]
        tokens = {"prompt_tokens": usage.prompt, "total_tokens": usage.prompt}
        return {"object": "list", "data": data, "model": self._model, "usage": tokens}

    def _vector(self, reply: Reply) -> str | list[float]:
        pooled, dimensions = reply.request.pooled, self._given.dimensions
        assert pooled is not None
        if dimensions and dimensions > len(pooled):
            raise bad("dimensions", f"this model's embeddings have {len(pooled)}")
        values = normalize(pooled[:dimensions], dim=0).numpy()
        return (
            b64encode(values.astype("<f4").tobytes()).decode()
            if self._given.encoding_format == "base64"
            else values.tolist()
        )
