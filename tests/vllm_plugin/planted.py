"""Tiny checkpoints whose heads are often right, and a reference that shares no code with `mtp`.

A base does nearly all of its work in its first layer, and its head is that layer behind a noisy
projection. So a draft depends on every weight, on RoPE and on the whole cache.
"""

import copy
import shutil
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import mtp
from mtp.cli.main import main
from tests.tiny import VOCAB, byte_tokenizer, edit_json, fill_zero_routers, load_base, write_tensors
from tests.vllm_plugin.plain_lookup import chosen

HIDDEN, THETA, LENGTH = 128, 500.0, 512
DRAFT_VOCAB = torch.arange(VOCAB)[torch.arange(VOCAB) % 9 != 4]
_SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,  # vLLM's attention on a CPU needs heads of 32 or more.
    "num_key_value_heads": 2,
    "max_position_embeddings": LENGTH,
    "rms_norm_eps": 1e-5,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_ERNIE = {
    "model_type": "ernie4_5_moe",
    "tie_word_embeddings": True,
    "moe_intermediate_size": 32,
    "moe_num_experts": 4,
    "moe_k": 2,
    "num_nextn_predict_layers": 1,
}
_QWEN = {"head_dim": 64, "layer_types": ["full_attention"] * 2, "mtp_num_hidden_layers": 1}
_QWEN_EXPERTS = _QWEN | {"num_experts": 4, "num_experts_per_tok": 2}
_QWEN_EXPERTS |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_EXPERTS |= {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 1.5}
_EXPERTS |= {"first_k_dense_replace": 0, "num_nextn_predict_layers": 1}
_LATENT = _EXPERTS | {"num_key_value_heads": 4, "q_lora_rank": 64, "kv_lora_rank": 512}
_LATENT |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_LATENT |= {"qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 64}
_ERNIE_NAMES = {
    "embed": "model.mtp_emb_norm.0.weight",
    "hidden": "model.mtp_hidden_norm.0.weight",
    "projection": "model.mtp_linear_proj.0.weight",
    "block": "model.mtp_block.0.",
    "final": "model.norm.weight",
}
_MIMO_NAMES = {
    "embed": "model.mtp_layers.0.token_layernorm.weight",
    "hidden": "model.mtp_layers.0.hidden_layernorm.weight",
    "projection": "model.mtp_layers.0.input_proj.weight",
    "block": "model.mtp_layers.0.",
    "final": "model.mtp_layers.0.final_layernorm.weight",
}
_QWEN_NAMES = {
    "embed": "mtp.pre_fc_norm_embedding.weight",
    "hidden": "mtp.pre_fc_norm_hidden.weight",
    "projection": "mtp.fc.weight",
    "block": "mtp.layers.0.",
    "final": "mtp.norm.weight",
}
_DEEPSEEK_NAMES = {
    "embed": "model.layers.2.enorm.weight",
    "hidden": "model.layers.2.hnorm.weight",
    "projection": "model.layers.2.eh_proj.weight",
    "block": "model.layers.2.",
    "final": "model.layers.2.shared_head.norm.weight",
}
_FAMILIES = {
    "ernie": (_ERNIE, _ERNIE_NAMES),
    "llama": ({"model_type": "llama"}, _ERNIE_NAMES),
    "mimo": ({"model_type": "qwen2"}, _MIMO_NAMES),  # MiMo's blocks are Qwen2's.
    "qwen3.5": (_QWEN | {"model_type": "qwen3_5_text"}, _QWEN_NAMES),
    "qwen3.5-moe": (_QWEN_EXPERTS | {"model_type": "qwen3_5_moe_text"}, _QWEN_NAMES),
    "qwen3-next": (_QWEN_EXPERTS | {"model_type": "qwen3_next"}, _QWEN_NAMES),
    "glm-4.5": (
        _EXPERTS | {"model_type": "glm4_moe", "head_dim": 64, "use_qk_norm": True},
        _DEEPSEEK_NAMES,
    ),
    "glm-4.7-flash": (
        _LATENT | {"model_type": "glm4_moe_lite", "mlp_layer_types": ["sparse"] * 2},
        _DEEPSEEK_NAMES,
    ),
    "deepseek-v3": (_LATENT | {"model_type": "deepseek_v3"}, _DEEPSEEK_NAMES),
}


@dataclass(frozen=True)
class Planted:
    family: str
    base: Path
    head: Path
    tensors: dict  # the base's and the head's, under the family's names

    @property
    def names(self):
        return _FAMILIES[self.family][1]

    @property
    def centre(self):
        """What is added to a stored gain."""
        return int(self.family.startswith("qwen"))


def plant(folder, family, noise=0.0005, **settings):
    """Write a base and a head folder. All but Llama's come out of their own checkpoints."""
    planted = Planted(family, folder / "base", folder / "head", {})
    names, centre = planted.names, planted.centre
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": THETA}
    config = AutoConfig.for_model(**_SHAPE | _FAMILIES[family][0] | settings, rope_parameters=rope)
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    fill_zero_routers(model)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.uniform_(0.5 - centre, 1.5 - centre)
        elif name.endswith("_proj.bias"):
            parameter.normal_(std=0.3)
        elif "layers.1." in name:
            parameter.mul_(0.15)
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.normal_(std=0.1)
    embeddings = model.get_input_embeddings().weight
    embeddings.copy_(0.1 * F.rms_norm(embeddings, [HIDDEN]))
    model.save_pretrained(folder / "base")
    byte_tokenizer().save_pretrained(folder / "base")

    own = load_file(planted.base / "model.safetensors")
    own = {name.replace("language_model.", ""): tensor for name, tensor in own.items()}
    head = {names["block"] + k.split(".", 3)[3]: v for k, v in own.items() if "layers.0." in k}
    head |= {names[gain]: torch.rand(HIDDEN) + 0.5 - centre for gain in ("embed", "hidden")}
    halves = [
        torch.diag(0.1 / (head[names["embed"]] + centre)),
        noise * torch.randn(HIDDEN, HIDDEN),
    ]
    head[names["projection"]] = torch.cat(halves[::-1] if family == "mimo" else halves, dim=1)
    if names["final"] not in own:
        head[names["final"]] = own["model.norm.weight"] * (1 + 0.1 * torch.randn(HIDDEN))
    planted.tensors.update({name: tensor.clone() for name, tensor in (own | head).items()})

    if family == "llama":
        side = shutil.copytree(planted.base, folder / "with-head")
        write_tensors(side, planted.tensors)
        mtp.load_head(model, side).save_pretrained(planted.head)
        edit_json(planted.head / "config.json", rope_interleaved=False, base_model="tiny-llama")
        return planted
    write_tensors(planted.base, planted.tensors)
    if family == "mimo":
        settings = {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
        edit_json(planted.base / "config.json", **settings)
    assert main(["extract", str(planted.base), "--out", str(planted.head)]) == 0
    return planted


def with_draft_vocab(planted, folder, int8=False):
    head = mtp.load_head(load_base(planted.base), planted.head)
    head.set_draft_vocab(DRAFT_VOCAB)
    head.set_draft_int8(int8)
    head.save_pretrained(folder)
    return folder


def _rounded(matrix):
    step = matrix.abs().amax(1, keepdim=True) / 127
    return (matrix / step).round() * step


class Reference:
    """What an engine must do with a planted head, from transformers' own layers."""

    def __init__(
        self,
        planted,
        *,
        draft_vocab=None,
        legacy=False,
        int8=False,
        lookup=False,
        before_norm=False,
        **overrides,
    ):
        self._lookup, self._before_norm = lookup, before_norm
        self._planted, self._legacy = planted, legacy
        self._base = load_base(planted.base, **overrides).requires_grad_(False)
        self._banned = torch.zeros(VOCAB, dtype=torch.bool)
        if draft_vocab is not None:
            self._banned = ~torch.isin(torch.arange(VOCAB), draft_vocab)
        self._block = copy.deepcopy(self._base.model)
        del self._block.layers[1:]
        self._block.norm.weight.copy_(self._weight("final"))
        self._projection, self._output = self._weight("projection"), self._base.lm_head.weight
        if int8:
            for matrix in (p for p in self._block.layers.parameters() if p.ndim == 2):
                matrix.copy_(_rounded(matrix))
            self._projection = _rounded(self._projection)
            self._output = _rounded(self._output - self._output[~self._banned].mean(0))
        if legacy:
            self._block.norm = torch.nn.Identity()

    def greedy(self, prompt, tokens):
        """Return the base's most likely token in the place of each of `tokens`."""
        logits = self._base(torch.tensor([prompt + tokens])).logits[0]
        return logits[len(prompt) - 1 : -1].argmax(-1).tolist()

    def passes(self, prompt, tokens, drafts):
        """Return how many of `tokens` each pass yields, with a number of `drafts` or a list."""
        depths = iter(drafts) if isinstance(drafts, list) else repeat(drafts)
        text = torch.tensor(prompt + tokens)
        hidden = self._base_states(text)
        known, counts = len(prompt) + 1, [1]
        while known < len(text):
            states, count = hidden[: known - 1], 1
            depth = next(depths, 0)
            while count <= depth and known + count < len(text):
                output = self._head(text[1 : known + count - 1], states)[-1:]
                chance, guess = self.logits(output)[0].softmax(-1).max(-1)
                if self._lookup:
                    so_far = text[: known + count - 1].tolist()
                    guess = chosen(guess, chance, so_far[:known], so_far[known:])
                if guess != text[known + count - 1]:
                    break
                states, count = torch.cat([states, output]), count + 1
            counts.append(count)
            known += count
        return counts

    def logits(self, states):
        return F.linear(states, self._output).masked_fill(self._banned, -torch.inf)

    def _base_states(self, text):
        model, seen = self._base.model, []
        with model.norm.register_forward_hook(lambda _, x, y: seen.extend([x[0][0], y[0]])):
            model(text[None])
        before_norm, after_norm = seen
        return before_norm if self._before_norm else after_norm

    def _head(self, tokens, states):
        embeds = self._base.get_input_embeddings()(tokens)
        if self._legacy:
            embeds[0] = 0
        halves = [
            F.rms_norm(x, [HIDDEN], self._weight(gain) + self._planted.centre, 1e-5)
            for x, gain in ((embeds, "embed"), (states, "hidden"))
        ]
        joined = torch.cat(halves[::-1] if self._planted.family == "mimo" else halves, dim=-1)
        x = F.linear(joined, self._projection)
        return self._block(inputs_embeds=x[None], use_cache=False).last_hidden_state[0]

    def _weight(self, name):
        return self._planted.tensors[self._planted.names[name]]
