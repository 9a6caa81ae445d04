"""Finding a base's weights, where they lie, if it computes exactly what our block does."""

import copy
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from mtp.block.rope import Rope
from mtp.block.weights import AttentionWeights, BlockWeights, DeltaWeights, leaves, tensors_of
from mtp.target.layers import UNLIMITED
from mtp.target.reader import CheckingReader, Gains
from mtp.target.runner import attention_windows, context_length
from mtp.target.stock import NotFusableError, StockCode
from mtp_kernels.compact import stored
from mtp_kernels.quantized import QuantizedTensor
from mtp_kernels.settings import Norm
from mtp_kernels.weight import Weight

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MAX_HEAD_DIM = 256


@dataclass(frozen=True)
class BaseWeights:
    embeddings: Tensor
    blocks: list[BlockWeights]
    final_norm: Norm
    output: Weight
    embedding_scale: float
    stream_scale: float  # from our residual stream to the base's
    logit_divisor: float
    rotary: Any  # the base's module
    head_dim: int
    context: int
    hub_kernels: Hashable  # that transformers has put in the place of the family's code

    @cached_property
    def attentions(self) -> dict[int, AttentionWeights]:
        mixers = enumerate(block.mixer for block in self.blocks)
        return {layer: mixer for layer, mixer in mixers if isinstance(mixer, AttentionWeights)}

    @cached_property
    def deltas(self) -> dict[int, DeltaWeights]:
        mixers = enumerate(block.mixer for block in self.blocks)
        return {layer: mixer for layer, mixer in mixers if isinstance(mixer, DeltaWeights)}

    @cached_property
    def tensors(self) -> list[Tensor]:
        return tensors_of((self.embeddings, self.blocks, self.final_norm, self.output))

    @property
    def kv_heads(self) -> int:
        return next(iter(self.attentions.values())).qkv[1].outputs // self.head_dim

    @property
    def windows(self) -> list[int]:
        return [mixer.scoring.window or UNLIMITED for mixer in self.attentions.values()]

    def rope(self, last_position: int) -> Rope:
        """Return the frequencies that a prompt gets if its greatest position is that."""
        rotary = self.rotary
        if rotary.rope_type in ("dynamic", "longrope"):  # These settle theirs at each call.
            rotary = copy.deepcopy(rotary)
            like = self.embeddings.new_empty(0)
            shape = (3, 1, 1) if hasattr(rotary, "mrope_section") else (1, 1)
            rotary(like, torch.full(shape, last_position, device=like.device))
        return Rope(rotary.inv_freq.float(), float(rotary.attention_scaling))

    @property
    def is_quantized(self) -> bool:
        return any(isinstance(tensor, QuantizedTensor) for tensor in self.tensors[1:])

    def describe(self) -> tuple[Hashable, Hashable]:
        """Return all that the first-use check depends on, and then the addresses that it reads."""
        parts = tuple(
            (stored(leaf).shape, stored(leaf).dtype) if isinstance(leaf, Tensor) else leaf
            for leaf in leaves((self.embeddings, self.blocks, self.final_norm, self.output))
        )
        own = (
            self.embeddings.dtype,
            self.embeddings.device,
            self.embedding_scale,
            self.logit_divisor,
        )
        addresses = tuple(stored(tensor).data_ptr() for tensor in self.tensors)
        return (own, parts, self.head_dim, self.hub_kernels), addresses


def read_weights(base: PreTrainedModel, gains: Gains, takes_bf16: bool = False) -> BaseWeights:
    """Raise `NotFusableError` for a base that may compute anything else. See `Weight`."""
    try:
        return _read(base, gains, takes_bf16)
    except AttributeError as error:  # A module was deleted, or transformers has renamed one.
        raise NotFusableError(f"the model lacks a part: {error}") from error


def _read(base: Any, gains: Gains, takes_bf16: bool) -> BaseWeights:
    code = StockCode(base)
    family, model = code.family, base.model
    if family.text and hasattr(model, "language_model"):
        code.expect(base, "ForConditionalGeneration")
        model = code.expect(model, "Model").language_model
    else:
        code.expect(base, "ForCausalLM")
    config, layers = code.expect(model, f"{family.text}Model").config, model.layers
    like: Tensor = code.expect(model.embed_tokens, nn.Embedding).weight
    if model.embed_tokens.max_norm is not None:
        raise code.refusal(model.embed_tokens, "limits its norms")
    layers, hidden = layers[: config.num_hidden_layers], like.shape[-1]
    attention = next((layer.self_attn for layer in layers if hasattr(layer, "self_attn")), None)
    if attention is None:
        raise NotFusableError("the model has no attention layer")
    if like.dtype not in _DTYPES or attention.head_dim > _MAX_HEAD_DIM:
        raise NotFusableError(f"no kernel takes {like.dtype} heads of {attention.head_dim}")
    # The stream is kept divided by the residuals' multiplier, which only the norms' epsilon feels.
    multiplier, embedding_scale, logit_divisor = 1.0, 1.0, 1.0
    if family.has_multipliers:
        multiplier, *others = {layer.residual_multiplier for layer in layers}
        if others or not multiplier > 0:
            raise NotFusableError("the layers lack one positive residual_multiplier")
        embedding_scale = model.embedding_multiplier / multiplier
        logit_divisor = base.config.logits_scaling
    reader = CheckingReader(code, model, multiplier, gains, takes_bf16)
    weights = BaseWeights(
        reader.matrix(model.embed_tokens, "weight"),
        [reader.checked_block(layer, n, attention.head_dim) for n, layer in enumerate(layers)],
        reader.norm(model.norm),
        reader.weight(base.lm_head),
        embedding_scale,
        multiplier,
        logit_divisor,
        code.expect(model.rotary_emb, f"{family.text}RotaryEmbedding"),
        attention.head_dim,
        context_length(base),
        frozenset(code.hub_kernels),
    )
    # The cache has its own idea of the windows, and forgets what lies outside those.
    if weights.windows != attention_windows(base):
        raise NotFusableError("the config's windows or layers disagree with the model's")
    heads = {tuple(w.outputs for w in mixer.qkv) for mixer in weights.attentions.values()}
    rules = {(mixer.rule[:5], mixer.rule.taps) for mixer in weights.deltas.values()}
    if len(heads) > 1 or len(rules) > 1:
        raise NotFusableError("the layers have different numbers of heads")
    if not weights.output.has_sizes(hidden) or model.norm.weight.shape != (hidden,):
        raise NotFusableError("the final norm or lm_head has an unusual shape")
    return weights
