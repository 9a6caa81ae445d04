"""Tiny checkpoints of the newer families, and their heads' arithmetic from transformers' layers.

The head's block is the last layer of a model one layer deeper, under the names that transformers
saves it with. Nothing here comes from `mtp`.
"""

import copy
import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests import tiny

_ROPE = {"rope_type": "default", "rope_theta": 300.0}
_QWEN = {
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "rope_parameters": _ROPE | {"partial_rotary_factor": 0.25},
}
_QWEN3_5 = _QWEN | {
    "rope_parameters": _QWEN["rope_parameters"]
    | {"mrope_section": [2, 1, 1], "mrope_interleaved": True},
    "mtp_num_hidden_layers": 1,
}
_QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}
_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "moe_intermediate_size": 24,
    "routed_scaling_factor": 1.5,
    "num_nextn_predict_layers": 1,
    "rope_parameters": _ROPE,
}
_LATENT = {
    "num_key_value_heads": tiny.HEADS,
    "kv_lora_rank": 20,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_YARN |= {"mscale": 0.7, "mscale_all_dim": 1.0}
# Each family's model type and settings. None is left at a default that the product could assume.
FAMILIES = {
    "Qwen3.5": ("qwen3_5_text", _QWEN3_5),
    "Qwen3.5-MoE": ("qwen3_5_moe_text", _QWEN3_5 | _QWEN_EXPERTS),
    "Qwen3-Next": ("qwen3_next", _QWEN | _QWEN_EXPERTS | {"norm_topk_prob": False}),
    "Qwen3-Next, dense": (
        "qwen3_next",
        _QWEN | {"num_experts": 0, "rope_parameters": _QWEN["rope_parameters"] | _YARN},
    ),
    "GLM-4.5": (
        "glm4_moe",
        _EXPERTS | {"head_dim": 24, "attention_bias": True, "use_qk_norm": True},
    ),
    "GLM-4.7-Flash": (
        "glm4_moe_lite",
        _EXPERTS | _LATENT | {"q_lora_rank": None, "v_head_dim": 28},
    ),
    "DeepSeek-V3": (
        "deepseek_v3",
        _EXPERTS
        | _LATENT
        | {"q_lora_rank": 36, "v_head_dim": 14, "rope_parameters": _ROPE | _YARN}
        | {"first_k_dense_replace": 1},
    ),
}
_QWEN_NAMES = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
_EXTRA_LAYER_NAMES = ("enorm", "hnorm", "eh_proj", "shared_head.norm")


class Reference(torch.nn.Module):
    def __init__(self, deeper):
        super().__init__()
        self.block, self.rope = deeper.model.layers[-1], deeper.model.rotary_emb
        self.embed_norm, self.hidden_norm, self.norm = (
            copy.deepcopy(deeper.model.norm) for _ in range(3)
        )
        self.projection = torch.nn.Linear(2 * tiny.HIDDEN, tiny.HIDDEN, bias=False)

    @torch.no_grad()
    def forward(self, embeds, hidden):
        """Map one text's embeddings and states, each [seq, H], to the head's states."""
        halves = self.embed_norm(embeds), self.hidden_norm(hidden)
        x, length = self.projection(torch.cat(halves, -1))[None], len(hidden)
        positions = torch.arange(length)[None]
        axes = positions.expand(3, -1, -1) if hasattr(self.rope, "mrope_section") else positions
        future = torch.full((1, 1, length, length), -torch.inf).triu(1)
        x = self.block(x, attention_mask=future, position_embeddings=self.rope(x, axes))
        return self.norm(x)[0]


@dataclass
class Saved:
    """Tests must leave it as it is."""

    folder: Path
    base: object
    reference: Reference
    head_tensors: dict

    @torch.no_grad()
    def logits(self, tokens, hidden, drafts=()):
        """Return the logits after a text's entries and `drafts`, computing everything afresh."""
        for draft in (*drafts, None):
            state = self.reference(self.base.get_input_embeddings()(tokens), hidden)[-1:]
            if draft is not None:
                tokens, hidden = (
                    torch.cat([tokens, torch.tensor([draft])]),
                    torch.cat([hidden, state]),
                )
        return self.base.lm_head(state[0])

    def drafts(self, tokens, hidden, k):
        """Return `k` draft tokens and their probabilities."""
        chosen, confidence = [], []
        for _ in range(k):
            probability, token = self.logits(tokens, hidden, chosen).softmax(-1).max(-1)
            chosen.append(int(token))
            confidence.append(float(probability))
        return chosen, confidence


def _model(family, layers, recurrent, sizes):
    model_type, settings = FAMILIES[family]
    settings = tiny.SHAPE | copy.deepcopy(settings) | sizes | {"num_hidden_layers": layers}
    if "qwen" in model_type:
        first = "linear_attention" if recurrent else "full_attention"
        settings["layer_types"] = [first] + ["full_attention"] * (layers - 1)
    tokens = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": None}
    config = AutoConfig.for_model(model_type, **settings, **tokens, initializer_range=0.06)
    options = {"attn_implementation": "eager"} if layers > 2 else {}
    return AutoModelForCausalLM.from_config(config, **options).eval()


@torch.no_grad()
def save(folder, family, recurrent=True, **sizes):
    """Write a base that mostly follows its last token, with a head that roughly knows that rule."""
    torch.manual_seed(0)
    base, deeper = (_model(family, layers, recurrent, sizes) for layers in (2, 3))
    base.get_input_embeddings().weight.normal_(std=2)
    reference = Reference(deeper)
    for name, tensor in reference.state_dict().items():
        if tensor.ndim == 1:
            spread = 0.1 if name.startswith(("embed_norm", "norm")) else 0.4
            tensor += spread * torch.empty_like(tensor).uniform_(-1, 1)
        elif name.endswith(("mlp.gate.weight", "q_proj.weight", "q_b_proj.weight")):
            tensor.normal_(std=0.2)
    reference.projection.weight.mul_(0.7).add_(torch.eye(tiny.HIDDEN, 2 * tiny.HIDDEN))

    deeper.save_pretrained(folder)
    last, is_qwen = "model.layers.2.", "Qwen" in family
    outer, block = ("mtp.", "mtp.layers.0.") if is_qwen else (last, last)
    stored = load_file(folder / "model.safetensors")
    head = {n.replace(last, block): t.clone() for n, t in stored.items() if n.startswith(last)}
    own = reference.embed_norm, reference.hidden_norm, reference.projection, reference.norm
    for name, module in zip(_QWEN_NAMES if is_qwen else _EXTRA_LAYER_NAMES, own, strict=True):
        head[f"{outer}{name}.weight"] = module.weight.clone()
    if not is_qwen:
        head[last + "embed_tokens.weight"] = base.get_input_embeddings().weight.clone()
        head[last + "shared_head.head.weight"] = base.lm_head.weight.clone()

    (folder / "model.safetensors").unlink()
    base.save_pretrained(folder)
    tiny.byte_tokenizer().save_pretrained(folder)
    tiny.write_tensors(folder, load_file(folder / "model.safetensors") | head)
    return Saved(folder, tiny.load_base(folder), reference, head)


def with_vision(saved, folder):
    """Write a Qwen3.5 again as it is published: as the text model of an image-text one."""
    text = json.loads((saved.folder / "config.json").read_text())
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": tiny.HIDDEN, "num_position_embeddings": 4, "patch_size": 2}
    model_type = text["model_type"].removesuffix("_text")
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(saved.base.model.state_dict())
    model.lm_head.load_state_dict(saved.base.lm_head.state_dict())
    model.save_pretrained(folder)
    tiny.write_tensors(folder, load_file(folder / "model.safetensors") | saved.head_tensors)
    return AutoModelForImageTextToText.from_pretrained(folder)


def stacks_of(experts):
    """Return quantised experts' values as transformers holds them: gates and ups, and downs."""
    *halves, down = (p[:].unflatten(0, (experts.num_experts, -1)) for p in experts.parameters())
    return torch.cat(halves, 1), down
