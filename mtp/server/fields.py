"""The fields of each kind of request. Any other is refused."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import from_json

from mtp.limits import REPETITION_PENALTIES, TEMPERATURES
from mtp.server.errors import ApiError, unsupported

MAX_ITEMS = 10_000  # of messages, or of one message's parts
MAX_PROMPTS = 128

Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
TokenId = Annotated[int, Field(ge=0)]
Object = dict[str, Any]
Objects = Annotated[list[Object], Field(max_length=MAX_ITEMS)]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _parsed(value: Any) -> Any:
    return from_json(value) if isinstance(value, str) else value


def _listed_prompts(value: Any) -> Any:
    is_tokens = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if is_tokens else _listed(value)


class Sampling(BaseModel):
    """What both a request and a generation config can say about the choice of tokens."""

    model_config = ConfigDict(allow_inf_nan=False)

    temperature: Annotated[float, Field(ge=0, le=TEMPERATURES[1])] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repetition_penalty: (
        Annotated[float, Field(ge=REPETITION_PENALTIES[0], le=REPETITION_PENALTIES[1])] | None
    ) = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None


Stops = Annotated[
    list[Annotated[str, Field(max_length=1024)]], Field(max_length=64), BeforeValidator(_listed)
]


class GenerationOptions(Sampling):
    """Arguments of transformers' `generate`. Those that the engine takes are typed."""

    model_config = ConfigDict(extra="allow")

    do_sample: bool | None = None
    max_new_tokens: Count | None = None
    eos_token_id: TokenId | list[TokenId] | None = None
    stop_strings: Stops | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(Sampling):
    model_config = ConfigDict(extra="forbid")
    # Fields that can't change an answer, and values at which others ask for nothing.
    inert: ClassVar[tuple[str, ...]] = (
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt"),
    )
    neutral: ClassVar[Object] = {}

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Count | None = None
    n: Count = 1
    stop: Stops | None = None
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = {}
    generation_config: Annotated[GenerationOptions, BeforeValidator(_parsed)] = GenerationOptions()

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Object) -> Object:
        return {
            name: value
            for name, value in given.items()
            if name not in cls.inert and value not in (None, cls.neutral.get(name))
        }

    @property
    def alternatives(self) -> int | None:
        """How many other tokens to give the log-probabilities of, or None for none at all."""
        return None


class Message(BaseModel):
    role: Annotated[str, Field(min_length=1)]
    content: str | Objects | None = None
    tool_calls: Objects | None = None
    tool_call_id: str | None = None
    name: str | None = None
    reasoning_content: str | None = None


class ChatBody(Body):
    neutral = {"modalities": ["text"], "verbosity": "medium", "functions": []}

    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_ITEMS, fail_fast=True)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Objects = []
    tool_choice: Literal["none", "auto", "required"] | Object = "auto"
    parallel_tool_calls: bool = True
    response_format: Object | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Object = {}

    @model_validator(mode="after")
    def _settle(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("`top_logprobs` needs `logprobs`; set that to true", "top_logprobs")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        self.tools = [_as_nested_function(tool) for tool in self.tools]
        return self

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


def _as_nested_function(tool: Object) -> Object:
    """Templates take a chat's nested tools, and the Responses API has them flat."""
    if tool.get("type", "function") != "function":
        raise unsupported("tools", "give only tools of type `function`")
    flat = {name: value for name, value in tool.items() if name != "type"}
    function = tool.get("function", flat)
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ApiError("each of `tools` needs a function with a `name`", "tools")
    return {"type": "function", "function": function}


class CompletionBody(Body):
    prompt: Annotated[
        list[str | Annotated[list[TokenId], Field(fail_fast=True)]],
        Field(min_length=1, max_length=MAX_PROMPTS),
        BeforeValidator(_listed_prompts),
    ]
    logprobs: Alternatives | None = None
    echo: bool = False
    suffix: str = ""
    best_of: Count | None = None
    return_token_ids: bool = False  # as in vLLM

    @model_validator(mode="after")
    def _settle(self) -> Self:
        if self.best_of not in (None, self.n):
            raise unsupported("best_of", "ask for `n` choices with `logprobs`, and pick one")
        if self.echo and self.logprobs is not None:
            raise unsupported("echo", "it has no `logprobs` of a prompt, so leave one out")
        return self

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


class TextOptions(BaseModel):
    format: Object | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(BaseModel):
    effort: str | None = None


class ResponseBody(Body):
    # The first two are for tools that OpenAI runs itself. A prompt is never truncated.
    inert = (*Body.inert, "max_tool_calls", "storage_routing", "truncation")
    neutral = {"background": False, "top_logprobs": 0}

    input: str | Objects
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Objects = []
    tool_choice: Literal["none", "auto", "required"] | Object = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = []
    chat_template_kwargs: Object = {}

    @model_validator(mode="after")
    def _settle(self) -> Self:
        if self.n > 1:
            raise unsupported("n", "use /v1/chat/completions")
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", "for log-probabilities, use /v1/chat/completions")
        return self
