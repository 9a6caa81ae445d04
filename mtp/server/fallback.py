"""The requests that only the model's own `generate` can serve, such as those with images."""

import secrets
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from mtp.errors import first_line
from mtp.server.errors import ApiError
from mtp.server.job import Job
from mtp.server.model import ServedModel
from mtp.target.runner import input_device


class _Follower:
    """Is a streamer and a stopping criterion. Beam search takes only the latter."""

    def __init__(self, on_tokens: Callable[[list[int]], bool], is_streamer: bool) -> None:
        self._on_tokens, self._is_streamer = on_tokens, is_streamer
        self._tokens: list[int] | None = None
        self._has_ended = False

    def put(self, ids: Tensor) -> None:
        if self._tokens is None:  # The prompt comes first.
            self._tokens = []
        else:
            self._tokens += ids.flatten().tolist()
            self._has_ended = self._on_tokens(self._tokens)

    def end(self) -> None:
        """The caller learns of that as `generate` returns."""

    def __call__(self, input_ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
        has_ended = self._has_ended if self._is_streamer else self._on_tokens([])
        return torch.full((len(input_ids),), has_ended, device=input_ids.device)


def generate(
    model: ServedModel, job: Job, index: int, on_tokens: Callable[[list[int]], bool]
) -> list[int]:
    """Return a choice's tokens. Between passes, `on_tokens` gets those so far, and says to end."""
    base: Any = model.base
    settings, params = job.settings, job.settings.for_choice(index)
    ids = torch.tensor([job.prompt.ids])
    inputs = job.prompt.media or {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    device = input_device(base)
    inputs = {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}
    has_beams = "num_beams" in settings.beyond_engine
    follower = _Follower(on_tokens, is_streamer=not has_beams)
    sampling = {name: getattr(params, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    options = settings.overrides | (sampling if params.temperature else {})
    options |= {"generation_mode": "text"} if hasattr(base, "has_talker") else {}  # and no speech
    options |= {
        "do_sample": params.temperature > 0,
        "max_new_tokens": params.max_tokens,
        "eos_token_id": sorted(params.stop_token_ids) or None,
        "stop_strings": settings.stop_strings if has_beams and settings.stop_strings else None,
        "repetition_penalty": 1.0,  # It is among the processors.
        "num_return_sequences": 1,
        "return_dict_in_generate": False,
    }
    grammar = [settings.grammar] if settings.grammar else []
    torch.manual_seed(secrets.randbits(63) if params.seed is None else params.seed)
    try:
        sequences = base.generate(
            **inputs,
            **options,
            logits_processor=LogitsProcessorList([*params.processors, *grammar]),
            stopping_criteria=[follower],
            streamer=None if has_beams else follower,
            tokenizer=model.tokenizer,
        )
    except (AttributeError, LookupError, TypeError) as error:
        if not settings.overrides:
            raise
        message = f"transformers refuses this `generation_config`: {first_line(error)}"
        raise ApiError(message, "generation_config") from error
    return list(sequences[0, ids.shape[1] :].tolist())
