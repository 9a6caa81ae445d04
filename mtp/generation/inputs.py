"""The base's inputs, as `generate` has prepared them and as its loop would carry them on."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer
from transformers.utils.generic import ModelOutput

from mtp.target.checks import relative_error, tolerance
from mtp.target.interface import UndraftableError
from mtp.target.prompts import Compilation, PromptBatch
from mtp.target.runner import CACHE_NAMES, final_states, input_device
from mtp.target.view import eager_view

# What a target is given, or what changes no logit.
_KNOWN = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", *CACHE_NAMES),
    *("logits_to_keep", "use_cache", "output_attentions", "output_hidden_states"),
}


def cache_in(fields: Mapping[str, Any]) -> Any:
    return next((fields[name] for name in CACHE_NAMES if fields.get(name) is not None), None)


class Inputs:
    """Makes plain passes with the base's own methods, and lets a target take over between them."""

    def __init__(self, base: Any, config: Any, prepared: Mapping[str, Any]) -> None:
        self._base, self._config, self._kwargs = base, config, dict(prepared)
        self._is_first = True
        self._compiled = None
        if base._valid_auto_compile_criteria(self._kwargs, config):
            self._compiled = base.get_compiled_call(config.compile_config)

    @property
    def cache(self) -> Cache | None:
        cache: Cache | None = cache_in(self._kwargs)
        return cache

    @property
    def cache_field(self) -> dict[str, Any]:
        """As a returned dictionary has it."""
        return {name: self._kwargs[name] for name in CACHE_NAMES if name in self._kwargs}

    @property
    def further(self) -> list[str]:
        """Name the inputs that only the base itself can read, such as an image."""
        positions = self._kwargs.get("position_ids")
        if positions is not None and positions.ndim > 2 and (positions != positions[0]).any():
            return [*_further(self._kwargs), "position_ids"]
        return _further(self._kwargs)

    @property
    def has_masked_row(self) -> bool:
        """Whether a row has no token to attend to. Each attention function has its own answer."""
        mask = self._kwargs.get("attention_mask")
        return torch.is_tensor(mask) and not mask.any(-1).all()

    def prompt(self, ids: Tensor) -> PromptBatch:
        """Describe the text so far, for a target."""
        kwargs, config, cache = self._kwargs, self._config, self.cache
        cached = 0 if cache is None else int(cache.get_seq_length())
        mask, inputs = kwargs.get("attention_mask"), ids
        # Newer releases drop a mask of ones, and note its length.
        length = getattr(config, "_mask_length", -1) if mask is None else mask.shape[-1]
        if not self._is_first:
            inputs, length = ids if cache is None else ids[:, -1:], -1
        elif kwargs.get("inputs_embeds") is not None:
            inputs = kwargs["inputs_embeds"][:, cached:]
        elif length == ids.shape[1]:
            inputs = ids[:, cached:]
        batch, count = inputs.shape[:2]
        if count == 0 and length == cached:
            raise UndraftableError("the prompt has no token beyond those in the cache")
        if count == 0:
            raise ValueError(
                f"the prompt has no token beyond the {cached} in the cache; pass at least one more"
            )
        if mask is None:
            mask = torch.ones(batch, cached + count if length < 0 else length)
        if mask.shape != (batch, cached + count):
            if not self._is_first:
                raise UndraftableError("the model's cache holds more than its text")
            if len(mask) == batch and mask.shape[-1] > cached + count:
                raise UndraftableError("the attention_mask is longer than the text")
            raise ValueError(
                "attention_mask must have the shape of input_ids with any cached tokens, "
                f"{[batch, cached + count]}, got {list(mask.shape)}"
            )
        positions, planes = self._positions(ids), None
        if positions is not None:
            positions = positions[..., -count:].expand(*positions.shape[:-2], batch, -1)
            if positions.ndim > 2:  # For text, a multimodal base's planes advance together.
                positions, planes = positions[0], (positions - positions[0])[..., -1:].cpu()
        compilation = None
        if self._compiled is not None and cache is not None:
            compilation = Compilation(self._compiled, cache.get_max_length())
        copies = 1 if cached else config.num_return_sequences
        chunk = config.prefill_chunk_size if self._is_first else None
        return PromptBatch(
            inputs, positions, mask.bool().cpu(), cache, copies, chunk, planes, compilation
        )

    def step(self, ids: Tensor) -> Tensor:
        """Make plain decoding's next pass, and return its logits [batch, vocabulary]."""
        return self._step(ids, self._base, self._compiled or self._base)

    def step_with_states(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Also return the final states [batch, seq, H] of the tokens that it read."""
        model = eager_view(self._base)
        if self._is_first and "logits_to_keep" in self._kwargs:
            self._kwargs["logits_to_keep"] = 0  # The hook sees all states, and passes on one.
        with final_states(model, 1) as states:
            logits = self._step(ids, model, model)
        if "logits_to_keep" in self._kwargs:
            self._kwargs["logits_to_keep"] = 1
        return logits, torch.cat(states, 1) if states else logits.new_empty(len(ids), 0, 0)

    def logits_of_text_alone(self, ids: Tensor) -> Tensor | None:
        """Return the next pass's logits without the further inputs, and change nothing."""
        kwargs, cache = self._kwargs, self.cache
        inputs = {"input_ids": ids[:, -1:], "attention_mask": kwargs.get("attention_mask")}
        if (positions := self._positions(ids)) is not None:
            inputs["position_ids"] = positions[..., -1:]
        device = input_device(self._base)
        inputs = {name: value.to(device) for name, value in inputs.items() if value is not None}
        # A dynamic layer replaces its tensors at a pass, so a copy can share them.
        layers = [one for one in getattr(cache, "layers", []) if isinstance(one, DynamicLayer)]
        shared = {id(entries): entries for one in layers for entries in (one.keys, one.values)}
        inputs |= dict.fromkeys(self.cache_field, copy.deepcopy(cache, shared))
        try:
            output = eager_view(self._base)(**inputs, use_cache=True, return_dict=True)
        except Exception:  # The base can't do without them.
            return None
        logits: Tensor = output.logits[:, -1]
        return logits

    def agree(self, actual: Tensor | None, expected: Tensor) -> bool:
        """Say whether two passes of the same shape computed the same thing."""
        limit = tolerance(self._base) / 20
        return actual is not None and relative_error(actual, expected) <= limit

    def skip(self, count: int) -> None:
        """Note that a target has written that many tokens, and filled the cache."""
        for _ in range(count):
            self._advance(ModelOutput())

    def _step(self, ids: Tensor, model: Any, call: Any) -> Tensor:
        if self._is_first:
            output = model._prefill(ids, self._config, self._kwargs)
        else:
            output = call(**self._next_inputs(ids), return_dict=True)
        self._advance(output)
        logits: Tensor = output.logits[:, -1]
        return logits

    def _next_inputs(self, ids: Tensor) -> dict[str, Any]:
        count = 1 if self._kwargs["use_cache"] else None
        prepare = self._base.prepare_inputs_for_generation
        return dict(prepare(ids, next_sequence_length=count, **self._kwargs))

    def _positions(self, ids: Tensor) -> Tensor | None:
        """Once the base has filled a cache, go on as it counts: PaliGemma starts from 1."""
        inputs = self._kwargs if self._is_first else self._next_inputs(ids)
        return inputs.get("position_ids")

    def _advance(self, output: Any) -> None:
        self._kwargs = self._base._update_model_kwargs_for_generation(output, self._kwargs)
        self._is_first = False


def _further(kwargs: Mapping[str, Any]) -> list[str]:
    """transformers adds an empty `mm_encoder_outputs` to a multimodal base's text."""
    given = {name: value for name, value in kwargs.items() if name not in _KNOWN}
    return [
        name
        for name, value in given.items()
        if value is not None and not (isinstance(value, dict) and not value)
    ]
