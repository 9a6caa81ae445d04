"""A request's messages or text, as the model's input."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from transformers.cli.serving.utils import BaseHandler, Modality

from mtp.data.chat import first_tokens
from mtp.errors import first_line
from mtp.server.errors import ApiError, unsupported
from mtp.server.fields import ChatBody, Object
from mtp.server.model import ServedModel

_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = ("image_url", "input_image", "input_audio", "audio_url", "video_url")
# For each token of the context. A longer text is measured first, as tokenising 4 MB takes 10 s.
_SAFE_CHARACTERS = 4
# `tools` is a field. The others would change the tokenizer under the other requests.
_RESERVED = ("tools", "padding", "truncation", "max_length", "tokenizer_kwargs")
_VIDEO_FRAMES = 32  # Some processors would load them all.


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    text: str
    media: Mapping[str, Any] = field(default_factory=dict)  # with any: all of the model's inputs


def text_prompt(model: ServedModel, given: str | list[int]) -> Prompt:
    if isinstance(given, str):
        ids = first_tokens(model.tokenizer, given, model.context, special=True)
        return Prompt(_checked(model, ids, "prompt"), given)
    if max(given, default=0) >= model.vocabulary:
        raise ApiError(f"the tokens of `prompt` must be below {model.vocabulary}", "prompt")
    return Prompt(_checked(model, given, "prompt"), str(model.tokenizer.decode(given)))


def chat_prompt(model: ServedModel, body: ChatBody) -> Prompt:
    reader: Any = model.processor or model.tokenizer
    if not reader.chat_template:
        raise ApiError("the model has no chat template; use /v1/completions", "messages")
    template = str(reader.chat_template)
    messages = [message.model_dump(exclude_defaults=True) for message in body.messages]
    media = _media_in(model, messages)
    options = _template_variables(body, template)
    if "video_url" in media:
        options = {"num_frames": _VIDEO_FRAMES, "load_audio_from_video": True} | options
    for message in messages:
        if message["role"] == "developer" and "developer" not in template:
            message["role"] = "system"
    try:
        turns = _turns(messages, Modality.MULTIMODAL if model.processor else Modality.LLM)
        render = partial(reader.apply_chat_template, turns, add_generation_prompt=True, **options)
        text = render(tokenize=False)
        check_length(model, text, "messages")
        inputs = render(tokenize=True, return_dict=True, return_tensors="pt" if media else None)
    except ApiError:
        raise
    except Exception as error:  # A template is a program, and an image may be any bytes.
        raise ApiError(
            f"the model can't read these `messages` ({type(error).__name__}: {first_line(error)}); "
            "check their roles, content, tool calls and `chat_template_kwargs`",
            "messages",
        ) from error
    ids = torch.as_tensor(inputs["input_ids"]).flatten().tolist()
    return Prompt(_checked(model, ids, "messages"), text, inputs if media else {})


def _turns(messages: list[Object], modality: Modality) -> list[Object]:
    """transformers drops the text beside a call, and the fields that it doesn't know."""
    convert = partial(BaseHandler.get_processor_inputs_from_messages, modality=modality)
    texts = convert([message | {"tool_calls": None} for message in messages])
    return [a | b | c for a, b, c in zip(messages, convert(messages), texts, strict=True)]


def check_length(model: ServedModel, text: str, param: str) -> None:
    """Refuse a text that is far too long, without tokenising it all."""
    if len(text) > _SAFE_CHARACTERS * model.context:
        _checked(model, first_tokens(model.tokenizer, text, model.context), param)


def _media_in(model: ServedModel, messages: list[Object]) -> set[str]:
    """transformers would drop in silence the parts that the model can't take."""
    lists = (m["content"] for m in messages if isinstance(m.get("content"), list))
    kinds = {str(part.get("type")) for parts in lists for part in parts} - {*_TEXT_PARTS}
    if strange := kinds - {*(_MEDIA_PARTS if model.processor else ())}:
        message = f"the model takes no content of type `{min(strange)}` in `messages`; send text"
        raise ApiError(message, "messages")
    return kinds


def _template_variables(body: ChatBody, template: str) -> Object:
    variables: Object = {"tools": body.tools or None}
    if (effort := body.reasoning_effort) is not None:
        if "reasoning_effort" in template:
            variables["reasoning_effort"] = effort
        elif effort == "none":
            variables["enable_thinking"] = False
        else:
            raise unsupported("reasoning_effort", "the model has no such levels, so leave it out")
    if reserved := body.chat_template_kwargs.keys() & _RESERVED:
        raise unsupported("chat_template_kwargs", f"leave out `{min(reserved)}`")
    return variables | body.chat_template_kwargs


def _checked(model: ServedModel, ids: list[int], param: str) -> list[int]:
    if not ids:
        raise ApiError(f"`{param}` has no tokens; give some text", param)
    if len(ids) >= model.context:
        raise ApiError(
            f"the model's context holds {model.context} tokens, and `{param}` leaves no room for "
            "an answer; send less",
            param,
            code="context_length_exceeded",
        )
    return ids
