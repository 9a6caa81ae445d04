"""Tiny real models, checkpoints and tokenizers."""

import json

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    Ernie4_5_MoeConfig,
    Ernie4_5_MoeForCausalLM,
    PreTrainedTokenizerFast,
)

import mtp
from mtp.train.start import new_head

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB, HIDDEN, INNER, HEADS, KV_HEADS = 260, 64, 96, 4, 2
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "max_position_embeddings": 1024,
}
# With AVX512-BF16, bitsandbytes runs a 4-bit layer only if its input size is a multiple of 64.
QUANTISABLE = {"intermediate_size": 128}
QUANTISABLE_ERNIE = QUANTISABLE | {"moe_intermediate_size": 64}


def head_tensors(layers=1, seed=1, inner=INNER):
    """A random head under ERNIE's names, spelled out here apart from the product's table."""
    generator = torch.Generator().manual_seed(seed)
    keys = HIDDEN // HEADS * KV_HEADS
    shapes = {
        "emb_norm.{}": (HIDDEN,),
        "hidden_norm.{}": (HIDDEN,),
        "linear_proj.{}": (HIDDEN, 2 * HIDDEN),
        "block.{}.input_layernorm": (HIDDEN,),
        "block.{}.self_attn.q_proj": (HIDDEN, HIDDEN),
        "block.{}.self_attn.k_proj": (keys, HIDDEN),
        "block.{}.self_attn.v_proj": (keys, HIDDEN),
        "block.{}.self_attn.o_proj": (HIDDEN, HIDDEN),
        "block.{}.post_attention_layernorm": (HIDDEN,),
        "block.{}.mlp.gate_proj": (inner, HIDDEN),
        "block.{}.mlp.up_proj": (inner, HIDDEN),
        "block.{}.mlp.down_proj": (HIDDEN, inner),
    }
    tensors = {}
    for layer in range(layers):
        for name, shape in shapes.items():
            values = torch.randn(shape, generator=generator)
            values = 1 + 0.3 * values if len(shape) == 1 else values / shape[1] ** 0.5
            tensors[f"model.mtp_{name.format(layer)}.weight"] = values
    return tensors


def fill_zero_routers(model):
    """Older transformers leave ERNIE's at zero, so all experts would tie."""
    for name, weight in model.named_parameters():
        if name.endswith("gate.weight") and not weight.any():
            weight.data.normal_(std=0.1, generator=torch.Generator().manual_seed(0))


def save_ernie(folder, *, tied=True, rope=None, sizes=None):
    """Write a tiny ERNIE checkpoint with its head, and return all of its tensors."""
    torch.manual_seed(0)
    config = Ernie4_5_MoeConfig(
        **SHAPE | {"moe_intermediate_size": 16} | (sizes or {}),
        moe_num_experts=4,
        moe_k=2,
        num_nextn_predict_layers=1,
        tie_word_embeddings=tied,
        initializer_range=0.1,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0} | (rope or {}),
    )
    model = Ernie4_5_MoeForCausalLM(config)
    model.model.norm.weight.data.uniform_(0.5, 1.5)
    fill_zero_routers(model)
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors") | head_tensors(inner=config.intermediate_size)
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    write_tensors(folder, tensors)
    return tensors


def write_tensors(folder, tensors):
    # A loaded model may map the old file, so that must be replaced and not written over.
    (folder / "model.safetensors").unlink(missing_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load_base(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **({"dtype": torch.float32} | options))


def ernie_with_head(folder, layers=1, **options):
    """Return a tiny ERNIE, its head with `layers` layers, and the checkpoint's tensors."""
    tensors = save_ernie(folder) | head_tensors(layers)
    base = load_base(folder)
    write_tensors(folder, tensors)
    edit_json(folder / "config.json", num_nextn_predict_layers=layers)
    return base, mtp.load_head(base, **options), tensors


def guessable_model(model_type="llama", attention="sdpa", **settings):
    """Return a base that mostly follows its last token, and a head that knows that rule.

    The base's layers disturb the rule, so some drafts are accepted and some are not.
    """
    torch.manual_seed(0)
    shape = SHAPE | {"head_dim": HIDDEN // HEADS} if model_type != "gpt2" else SHAPE
    tokens = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": None}
    config = AutoConfig.for_model(
        model_type, **(shape | tokens | settings), tie_word_embeddings=False, initializer_range=0.06
    )
    base = AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    base.get_input_embeddings().weight.data.normal_()
    head = new_head(base)
    layer = head.layers[0]
    layer.projection.copy_(torch.eye(HIDDEN, 2 * HIDDEN))
    layer.attention_out.zero_()
    layer.down.zero_()
    return base, head


def random_ids(*shape, seed=0):
    return torch.randint(3, VOCAB, shape, generator=torch.Generator().manual_seed(seed))


def random_hidden(*shape, seed=0):
    return torch.randn(*shape, HIDDEN, generator=torch.Generator().manual_seed(seed))


def byte_tokenizer(chat=True):
    """One token per byte."""
    special = ["<pad>", "<s>", "</s>", "<turn>"]
    symbols = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(special)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    if chat:
        tokenizer.chat_template = (
            "{% for m in messages %}<turn>{{ m.role[0] }}{{ m.content }}</s>{% endfor %}"
            "{% if add_generation_prompt %}<turn>a{% endif %}"
        )
    return tokenizer


def replaying_capture(function, _device):
    """Stands in for a CUDA graph: like one, it sees only the buffers that it was captured with."""
    outputs = function()

    def replay():
        for buffer, values in zip(outputs, function(), strict=True):
            buffer.copy_(values)

    return outputs, replay
