"""Finding a base's weights, where they lie, if it computes exactly what our block does."""

import copy
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, activations

from mtp.block.rope import Rope
from mtp.block.weights import BlockWeights
from mtp.model.linear import QuantizedLinear
from mtp.target.layers import UNLIMITED
from mtp.target.runner import attention_windows, context_length
from mtp.target.stock import NotFusableError, StockCode
from mtp_kernels.compact import CompactTensor, stored
from mtp_kernels.formats import Format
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
    rotary: Any  # the base's module
    kv_heads: int
    context: int
    hub_kernels: Hashable  # that transformers has put in the place of the family's code

    @property
    def window(self) -> int:
        """The shortest of any layer."""
        return min(block.window or UNLIMITED for block in self.blocks)

    def rope(self, last_position: int) -> Rope:
        """Return the frequencies that a prompt gets if its greatest position is that."""
        rotary = self.rotary
        if rotary.rope_type in ("dynamic", "longrope"):  # These settle theirs at each call.
            rotary = copy.deepcopy(rotary)
            like = self.embeddings.new_empty(0)
            rotary(like, torch.tensor([[last_position]], device=like.device))
        return Rope(rotary.inv_freq.float(), float(rotary.attention_scaling))

    @property
    def is_quantized(self) -> bool:
        weights = self.output, *(weight for block in self.blocks for weight in block.weights())
        return any(isinstance(weight.format, Format) for weight in weights)

    def tensors(self) -> Iterator[Tensor | None]:
        yield from (self.embeddings, self.final_norm.gain, *self.output[:3])
        for block in self.blocks:
            yield from block.tensors()

    def describe(self) -> tuple[Hashable, Hashable]:
        """Return all that the first-use check depends on, and then the addresses that it reads."""
        tensors = [None if tensor is None else stored(tensor) for tensor in self.tensors()]
        shapes = tuple(None if t is None else (t.shape, t.dtype) for t in tensors)
        settings = tuple((block.interleaved, block.window) for block in self.blocks)
        own = self.embeddings.dtype, self.embeddings.device, self.kv_heads, self.final_norm.eps
        kind = own, shapes, settings, self.hub_kernels
        return kind, tuple(tensor.data_ptr() for tensor in tensors if tensor is not None)


def read_weights(base: PreTrainedModel, takes_bf16: bool = False) -> BaseWeights:
    """Raise `NotFusableError` for a base that may compute anything else. See `Weight`."""
    try:
        return _Reader(base, takes_bf16).read()
    except AttributeError as error:  # A module was deleted, or transformers has renamed one.
        raise NotFusableError(f"the base lacks a part: {error}") from error


class _Reader:
    def __init__(self, base: PreTrainedModel, takes_bf16: bool) -> None:
        self._code = code = StockCode(base)
        self._takes_bf16 = takes_bf16
        self._base, self._family = code.expect(base, "ForCausalLM"), code.family
        self._model = code.expect(base.model, "Model")
        self._like: Tensor = code.expect(self._model.embed_tokens, nn.Embedding).weight
        self._eps: float = code.expect(self._model.norm, "RMSNorm").variance_epsilon
        self._rotary = code.expect(self._model.rotary_emb, "RotaryEmbedding")
        self._head_dim, self._hidden = 2 * len(self._rotary.inv_freq), self._like.shape[-1]

    def read(self) -> BaseWeights:
        base, model, config = self._base, self._model, self._model.config
        if self._like.dtype not in _DTYPES or self._head_dim > _MAX_HEAD_DIM:
            raise NotFusableError(f"no kernel takes {self._like.dtype} heads of {self._head_dim}")
        if model.embed_tokens.max_norm is not None:
            raise self._code.refusal(model.embed_tokens, "limits its norms")
        layers = model.layers[: config.num_hidden_layers]
        blocks = [self._block(layer, index, config) for index, layer in enumerate(layers)]
        # The cache has its own idea of the windows, and forgets what lies outside those.
        if [block.window or UNLIMITED for block in blocks] != attention_windows(base):
            raise NotFusableError("the config's windows or layers disagree with the base's")
        shapes = {tuple(weight.outputs for weight in block.qkv) for block in blocks}
        if len(shapes) != 1:
            raise NotFusableError("the layers have different numbers of heads")
        output, final_gain = self._weight(base.lm_head), self._gain(model.norm)
        if not output.has_sizes(self._hidden) or final_gain.shape != (self._hidden,):
            raise NotFusableError("the final norm or lm_head has an unusual shape")
        return BaseWeights(
            self._parameter(model.embed_tokens, "weight"),
            blocks,
            Norm(final_gain, self._eps),
            output,
            self._rotary,
            blocks[0].qkv[1].outputs // self._head_dim,
            context_length(base),
            frozenset(self._code.hub_kernels),
        )

    def _block(self, layer: Any, index: int, config: Any) -> BlockWeights:
        code, family = self._code, self._family
        code.expect(layer, "DecoderLayer")
        attention, mlp = code.expect(layer.self_attn, "Attention"), code.expect(layer.mlp, "MLP")
        is_torchs = isinstance(mlp.act_fn, nn.SiLU)
        code.expect(mlp.act_fn, nn.SiLU if is_torchs else activations.SiLUActivation)
        window, size = family.window(config, index), self._head_dim
        qkv = tuple(map(self._weight, (attention.q_proj, attention.k_proj, attention.v_proj)))
        group = qkv[0].outputs / qkv[1].outputs
        settings = ("head_dim", "scaling", "num_key_value_groups", "layer_idx", "is_causal")
        for name, usual in zip(settings, (size, size**-0.5, group, index, True), strict=True):
            if getattr(attention, name) != usual:
                raise code.refusal(attention, f"has an unusual {name}")
        if attention.config is not config or getattr(attention, "sliding_window", window) != window:
            raise code.refusal(attention, "has settings of its own")
        if attention.training and (attention.attention_dropout or layer.gradient_checkpointing):
            raise NotFusableError("the base is in training mode; call base.eval()")
        block = BlockWeights(
            attention_norm=Norm(self._gain(layer.input_layernorm), self._eps),
            qkv=qkv,
            query_gain=self._gain(attention.q_norm) if family.head_norms else None,
            key_gain=self._gain(attention.k_norm) if family.head_norms else None,
            attention_out=self._weight(attention.o_proj),
            mlp_norm=Norm(self._gain(layer.post_attention_layernorm), self._eps),
            gate_up=(self._weight(mlp.gate_proj), self._weight(mlp.up_proj)),
            down=self._weight(mlp.down_proj),
            interleaved=family.interleaved,
            window=window,
        )
        if not block.has_sizes(self._hidden, size):
            raise code.refusal(layer, "has tensors whose shapes don't fit together")
        return block

    def _gain(self, norm: Any) -> Tensor:
        if self._code.expect(norm, "RMSNorm").variance_epsilon != self._eps:
            raise self._code.refusal(norm, "has an epsilon of its own")
        return self._parameter(norm, "weight")

    def _weight(self, layer: Any) -> Weight:
        self._code.expect(layer, QuantizedLinear if type(layer) is QuantizedLinear else nn.Linear)
        bias = None if layer.bias is None else self._parameter(layer, "bias")
        return Weight(self._parameter(layer, "weight"), None, bias, self._takes_bf16)

    def _parameter(self, module: nn.Module, name: str) -> Tensor:
        # A parametrised module computes this attribute, and has no such parameter.
        tensor, like = module._parameters.get(name), self._like
        is_known = type(tensor) is nn.Parameter or isinstance(tensor, CompactTensor)
        if tensor is None or not is_known or tensor.layout != torch.strided:
            raise self._code.refusal(module, f"has a {name} that isn't a plain parameter")
        if tensor.dtype != like.dtype or tensor.device != like.device or not tensor.is_contiguous():
            raise self._code.refusal(
                module, "differs from the embeddings in dtype, device or layout"
            )
        return tensor
