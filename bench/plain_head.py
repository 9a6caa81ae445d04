"""The head in transformers' own modules, and the base that it would draft for."""

import inspect

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama import modeling_llama as llama

from mtp.draft.model import GUESSES


def llama_config(config, layers=1):
    return LlamaConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_hidden_layers=layers,
        num_attention_heads=config.num_attention_heads,
        num_key_value_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        rms_norm_eps=config.rms_norm_eps,
        rope_parameters=dict(config.rope_parameters),
        tie_word_embeddings=True,
        attn_implementation="sdpa",
    )


def random_base(config, layers, like):
    return LlamaForCausalLM(llama_config(config, layers)).to(like).eval()


class LastSlot:
    """A full static cache whose last slot takes the new entry, so attention needs no mask."""

    def __init__(self, keys, values):
        self.keys, self.values = keys, values

    def update(self, key, value, *_args, **_kwargs):
        self.keys[:, :, -1:], self.values[:, :, -1:] = key, value
        return self.keys, self.values


class PlainHead(nn.Module):
    """One draft step over the weights of `head`, which must have half-split RoPE."""

    def __init__(self, head, cache, fused_norms=False):
        super().__init__()
        config, ours = llama_config(head.config), head.layers[0]

        def norm(gain):
            module = (nn.RMSNorm if fused_norms else llama.LlamaRMSNorm)(
                len(gain), eps=config.rms_norm_eps
            )
            module.weight = gain
            return module

        self.embeddings, self.projection, self.output = (
            head.embeddings,
            ours.projection,
            head.output,
        )
        self.embed_norm, self.hidden_norm = norm(ours.embed_gain), norm(ours.hidden_gain)
        self.final_norm = norm(head.final_gain)
        self.rope = llama.LlamaRotaryEmbedding(config).to(head.output.device)
        with torch.device("meta"):
            self.block = block = llama.LlamaDecoderLayer(config, layer_idx=0)
        block.input_layernorm = norm(ours.attention_gain)
        block.post_attention_layernorm = norm(ours.mlp_gain)
        attention, mlp = block.self_attn, block.mlp
        linears = (attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj)
        linears += (mlp.gate_proj, mlp.up_proj, mlp.down_proj)
        weights = (*ours.qkv.split(head.config.qkv_sizes), ours.attention_out)
        weights += (*ours.gate_up.chunk(2), ours.down)
        for linear, weight in zip(linears, weights, strict=True):
            linear.weight = nn.Parameter(weight, requires_grad=False)
        is_new = "cache" in inspect.signature(block.forward).parameters
        self.cache_argument = {"cache" if is_new else "past_key_values": cache}

    def logits(self, tokens, hidden, positions):
        embeds = nn.functional.embedding(tokens, self.embeddings)
        joined = torch.cat([self.embed_norm(embeds), self.hidden_norm(hidden)], -1)
        x = nn.functional.linear(joined, self.projection)
        x = self.block(x, position_embeddings=self.rope(x, positions), **self.cache_argument)
        return nn.functional.linear(self.final_norm(x), self.output).float()

    def forward(self, tokens, hidden, positions):
        probabilities, drafts = self.logits(tokens, hidden, positions).softmax(-1).topk(GUESSES)
        return drafts, probabilities
