"""The bodies of requests. A parameter that is not here is refused, since it might have changed the reply."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StrictInt, model_validator

MAX_CHOICES = 64  # `n` times the prompts

# These say who is asking or how to bill them, and leave the reply alone.
_HARMLESS = {"user", "metadata", "store", "service_tier", "safety_identifier", "cache_prompt", "prediction"}
_HARMLESS |= {"prompt_cache_key", "prompt_cache_retention"}
# These change nothing at this value.
_NEUTRAL = {"logit_bias": {}, "echo": False, "suffix": "", "best_of": 1, "modalities": ["text"], "functions": []}

Stop = Annotated[str, Field(min_length=1, max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class Schema(BaseModel):
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")  # llama.cpp's place for it

    @property
    def constraint(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        return self.json_schema.schema_ if self.json_schema else self.schema_ or {"type": "object"}

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if self.type == "json_schema" and not (self.json_schema or self.schema_):
            raise ValueError("json_schema.schema is missing")
        return self


class Function(BaseModel):
    model_config = ConfigDict(extra="allow")

    name: str = Field(min_length=1, max_length=256)
    description: str | None = ""
    parameters: dict[str, Any] | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        return self.parameters or {"type": "object", "properties": {}, "additionalProperties": False}


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class Generation(BaseModel):
    """What both routes take."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str = ""
    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    temperature: float | None = Field(None, ge=0)
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(
        None, gt=0, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] = []
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _without_what_changes_nothing(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        kept = {name: value for name, value in body.items() if value is not None and name not in _HARMLESS}
        return {name: value for name, value in kept.items() if _NEUTRAL.get(name) != value}


class Completion(Generation):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    max_tokens: int | None = Field(16, ge=1)
    logprobs: TopLogprobs | None = None


class Chat(Generation):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: list[Tool] = Field([], max_length=512)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
