"""The head that a run starts from: a new one, or one that is already trained."""

import warnings
from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from mtp.checkpoint.base import fields_from_base, shared_matrices
from mtp.checkpoint.loading import load_head
from mtp.checkpoint.settings import block_fields
from mtp.head.config import HeadConfig
from mtp.head.module import Head
from mtp.train.recipe import Recipe

_FROM_WEIGHTS = ("embedding_scale", "base_model", "base_fingerprint")
_HEAD_DIM = 64  # for a base without attention
_USUAL = Recipe()


def head_config(
    base_config: PreTrainedConfig, vocab_size: int, hidden_size: int, recipe: Recipe = _USUAL
) -> HeadConfig:
    """Return the shape of a new head for a base with this text config."""
    fields = block_fields(base_config, vocab_size, hidden_size)
    if fields["num_attention_heads"] == 1 and hidden_size > _HEAD_DIM:
        heads = hidden_size // _HEAD_DIM
        fields |= {"num_attention_heads": heads, "head_dim": _HEAD_DIM}
        fields["num_key_value_heads"] = heads // 4 if heads % 4 == 0 else heads
    fields["rope_parameters"] = {"rope_type": "default", "rope_theta": recipe.rope_theta}
    return HeadConfig(**fields)


def new_head(base: PreTrainedModel, recipe: Recipe = _USUAL) -> Head:
    """Return an untrained head for the base."""
    matrices = shared_matrices(base)
    vocab_size, hidden_size = matrices[1].shape
    shape = head_config(base.config.get_text_config(), vocab_size, hidden_size, recipe)
    fields = fields_from_base(base, matrices)
    return trainable_head(replace(shape, **{n: fields[n] for n in _FROM_WEIGHTS}), *matrices)


def continued_head(base: PreTrainedModel, source: str) -> Head:
    """Return the head that `source` stands for, as one that belongs to this base."""
    with warnings.catch_warnings():
        # That is expected of a fine-tune. An unrelated base's head still gets its warning.
        warnings.filterwarnings("ignore", ".* was made for a model whose weights differ from")
        stored = load_head(base, source)
    if len(stored.layers) > 1:
        warnings.warn(
            f"{source} has {len(stored.layers)} layers. The first is trained to make every draft, "
            "and the new head holds only that one. The figure before training is that layer's too.",
            stacklevel=1,
        )
    matrices = stored.embeddings, stored.output
    fields = fields_from_base(base, matrices)
    config = replace(
        stored.config,
        num_nextn_predict_layers=1,
        base_model=fields["base_model"],
        base_fingerprint=fields["base_fingerprint"],
    )
    head, weights = trainable_head(config, *matrices), stored.state_dict()
    head.load_state_dict({name: weights[name] for name in head.state_dict()})
    head.set_draft_vocab(stored.draft_vocab)
    return head


def trainable_head(config: HeadConfig, embeddings: Tensor, output: Tensor) -> Head:
    """Return a head with fp32 weights. The base's matrices keep their type, and aren't copied."""
    wide = torch.empty((), dtype=torch.float32, device=output.device).expand(output.shape)
    head = Head(config, wide, wide)
    head.embeddings, head.output = embeddings.detach(), output.detach()
    return head
