"""A tiny MiMo: a Qwen2 with a head, and that head's arithmetic from transformers' Qwen2 layer."""

import json

import torch
from safetensors.torch import load_file
from transformers import Qwen2Config, Qwen2ForCausalLM
from transformers.models.qwen2 import modeling_qwen2 as qwen2

from tests import tiny

PREFIX = "model.mtp_layers.0."
# As on the hub, the model type is known only to code that comes with the checkpoint.
REMOTE_CODE = """
from transformers import Qwen2Config, Qwen2ForCausalLM

class MiMoConfig(Qwen2Config):
    model_type = "mimo"

class MiMoForCausalLM(Qwen2ForCausalLM):
    config_class = MiMoConfig
"""


class Reference(qwen2.Qwen2DecoderLayer):
    def __init__(self, config):
        super().__init__(config, 0)
        self.rope = qwen2.Qwen2RotaryEmbedding(config)
        self.input_proj = torch.nn.Linear(2 * tiny.HIDDEN, tiny.HIDDEN, bias=False)
        for name in ("token", "hidden", "final"):
            norm = qwen2.Qwen2RMSNorm(tiny.HIDDEN, config.rms_norm_eps)
            setattr(self, f"{name}_layernorm", norm)

    @torch.no_grad()
    def logits(self, base, tokens, states):
        return base.lm_head(self.states(base, tokens, states))[0].double()

    @torch.no_grad()
    def states(self, base, tokens, states):
        halves = (
            self.hidden_layernorm(states),
            self.token_layernorm(base.model.embed_tokens(tokens)),
        )
        x = self.input_proj(torch.cat(halves, -1))
        length = tokens.shape[1]
        future = torch.full((1, 1, length, length), -torch.inf).triu(1)
        turns = self.rope(x, torch.arange(length)[None])
        x = self(x, attention_mask=future, position_embeddings=turns)
        return self.final_layernorm(x)


def save(folder):
    """Write the checkpoint; return its base, its head's reference and all of its tensors."""
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 640.0}
    config = Qwen2Config(**tiny.SHAPE, rope_parameters=rope, initializer_range=0.1)
    base = Qwen2ForCausalLM(config).eval()
    base.model.norm.weight.data.uniform_(0.3, 3)
    base.save_pretrained(folder)
    tiny.byte_tokenizer().save_pretrained(folder)
    reference = Reference(base.config).eval()
    for parameter in reference.parameters():
        if parameter.ndim == 1:
            parameter.data.uniform_(0.5, 1.5)
    head = {PREFIX + name: tensor for name, tensor in reference.state_dict().items()}
    tensors = {n: t.clone() for n, t in (load_file(folder / "model.safetensors") | head).items()}
    tiny.write_tensors(folder, tensors)

    (folder / "mimo.py").write_text(REMOTE_CODE)
    stored = json.loads((folder / "config.json").read_text())
    del stored["rope_parameters"]
    stored |= {
        "model_type": "mimo",
        "architectures": ["MiMoForCausalLM"],
        "auto_map": {
            "AutoConfig": "mimo.MiMoConfig",
            "AutoModelForCausalLM": "mimo.MiMoForCausalLM",
        },
        "num_nextn_predict_layers": 1,
        "rope_theta": 640.0,
    }
    (folder / "config.json").write_text(json.dumps(stored))
    return base, reference, tensors
