"""Random weights under which a base counts upwards, and a head knows a chosen share of its tokens.

No token comes twice, so each can be made easy or hard. Each has a decoy that the base likes
a little less. Where the head should fail, its draft vocabulary holds only the decoy, so it is as
sure of its wrong drafts as of its right ones.
"""

import gc
import math

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from mtp.head.module import Head
from mtp.train.recipe import DRAFT_VOCAB_SIZE
from mtp.train.start import head_config

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
_SIZES += ("num_attention_heads", "num_key_value_heads")
SHAPES = {
    "mistral-7b": ("mistral", 32000, 4096, 14336, 32, 32, 8),
    "qwen2-7b": ("qwen2", 152064, 3584, 18944, 28, 28, 4),
    "ernie-21b": ("ernie4_5_moe", 103424, 2560, 12288, 28, 20, 4),
    "tiny": ("qwen2", 1024, 128, 192, 2, 4, 2),
    "tiny-moe": ("ernie4_5_moe", 1024, 128, 192, 2, 4, 2),
}
_EXPERTS = {
    "ernie-21b": {"moe_num_experts": 64, "moe_k": 6, "moe_intermediate_size": 1536},
    "tiny-moe": {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 32},
}
_DECOY = 0.97  # of the true token's logit: further off than bf16 rounds
_BASE_LOGIT = 16.0
_DISTURBANCE = 0.3  # of the embedding, by all layers together


@torch.no_grad()
def planted_base(shape, length, dtype, device):
    """Return a base whose greedy text is 0, 1, 2 and so on, for `length` tokens."""
    family, *sizes = SHAPES[shape]
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    settings = dict(zip(_SIZES, sizes, strict=True)) | tokens | _EXPERTS.get(shape, {})
    config = AutoConfig.for_model(family, **settings, tie_word_embeddings=False)
    if 2 * length > config.vocab_size:
        raise ValueError(f"{shape} has room for {config.vocab_size // 2} tokens, not {length}")
    torch.manual_seed(0)
    with torch.device(device):
        base = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    share = _DISTURBANCE / math.sqrt(2 * config.num_hidden_layers)
    for name, weight in base.model.layers.named_parameters():
        if weight.ndim >= 2:  # Routers too, so that tokens spread over the experts.
            is_added = "o_proj" in name or "down_proj" in name
            weight.normal_(std=(share if is_added else 1) / math.sqrt(weight.shape[-1]))

    embeddings, output = base.model.embed_tokens.weight, base.lm_head.weight
    scale = _BASE_LOGIT / config.hidden_size
    embeddings.normal_()
    output.normal_(std=scale)
    output[1:length] = scale * embeddings[: length - 1]
    embeddings[length : 2 * length] = embeddings[:length]
    output[length : 2 * length] = _DECOY * output[:length]
    return base


@torch.no_grad()
def planted_head(base, prompt_length, length, acceptance):
    """Return a head as `mtp train` sets one up, whose first guess is right that often."""
    embeddings, output = base.model.embed_tokens.weight, base.lm_head.weight
    vocabulary, hidden = output.shape
    head = Head(head_config(base.config, vocabulary, hidden), embeddings, output)
    layer = head.layer_at(0)
    layer.projection.copy_(torch.eye(hidden, 2 * hidden, device=output.device))
    layer.attention_out.mul_(_DISTURBANCE)
    layer.down.mul_(_DISTURBANCE)

    new = torch.randperm(length - prompt_length, generator=torch.Generator().manual_seed(0))
    known = torch.arange(length)
    known[prompt_length + new[round(acceptance * len(new)) :]] += length
    ids = torch.cat([known, torch.arange(2 * length, vocabulary)])[: max(DRAFT_VOCAB_SIZE, length)]
    head.set_draft_vocab(ids)
    head.set_draft_int8(True)

    # The size of a tree follows the head's confidence, so that should be near the truth.
    chance = min(max(acceptance, 0.01), 0.99)
    head.final_gain.fill_(math.log(len(ids) * chance / (1 - chance)) / _BASE_LOGIT)
    return head


def save_planted(folder, shape, prompt_length, length, acceptance, dtype, device):
    """Write `model` and `head` there, to be loaded as any others are. A token is its own number."""
    base = planted_base(shape, length, dtype, device)
    planted_head(base, prompt_length, length, acceptance).save_pretrained(folder / "head")
    base.save_pretrained(folder / "model", max_shard_size="4GB")
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    symbols = [*(f"Ġ{n}" for n in range(base.config.vocab_size - len(symbols))), *symbols]
    core = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder / "model")
    del base
    gc.collect()
    torch.cuda.empty_cache()
