"""Tiny checkpoints whose heads are often right, and a reference that shares no code with `mtp`.

A base does nearly all of its work in its first layer, and its head is that layer behind a noisy
projection. So a draft depends on every weight, on RoPE and on the whole cache.
"""

import copy
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import mtp
from mtp.cli.main import main
from tests.tiny import VOCAB, byte_tokenizer, edit_json, load_base, write_tensors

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
# MiMo's blocks are Qwen2's.
_FAMILIES = {"ernie": _ERNIE, "llama": {"model_type": "llama"}, "mimo": {"model_type": "qwen2"}}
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


@dataclass(frozen=True)
class Planted:
    family: str
    base: Path
    head: Path
    tensors: dict  # the base's and the head's, under the family's names

    @property
    def names(self):
        return _MIMO_NAMES if self.family == "mimo" else _ERNIE_NAMES


def plant(folder, family):
    """Write a base and a head folder. ERNIE's and MiMo's come out of their own checkpoints."""
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": THETA}
    config = AutoConfig.for_model(**_FAMILIES[family], **_SHAPE, rope_parameters=rope)
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.uniform_(0.5, 1.5)
        elif name.endswith("_proj.bias"):
            parameter.normal_(std=0.3)
        elif "layers.1." in name:
            parameter.mul_(0.15)
    embeddings = model.get_input_embeddings().weight
    embeddings.copy_(0.1 * F.rms_norm(embeddings, [HIDDEN]))
    model.save_pretrained(folder / "base")
    byte_tokenizer().save_pretrained(folder / "base")

    planted = Planted(family, folder / "base", folder / "head", {})
    names, own = planted.names, load_file(planted.base / "model.safetensors")
    head = {names["block"] + k: v.clone() for k, v in model.model.layers[0].state_dict().items()}
    head |= {names[gain]: torch.rand(HIDDEN) + 0.5 for gain in ("embed", "hidden")}
    halves = [torch.diag(0.1 / head[names["embed"]]), 0.0005 * torch.randn(HIDDEN, HIDDEN)]
    head[names["projection"]] = torch.cat(halves[::-1] if family == "mimo" else halves, dim=1)
    if family == "mimo":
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


def with_draft_vocab(planted, folder):
    head = mtp.load_head(load_base(planted.base), planted.head)
    head.set_draft_vocab(DRAFT_VOCAB)
    head.save_pretrained(folder)
    return folder


class Reference:
    """What an engine must do with a planted head, from transformers' own layers."""

    def __init__(self, planted, *, draft_vocab=None, legacy=False, **overrides):
        self._planted, self._legacy = planted, legacy
        self._base = load_base(planted.base, **overrides).requires_grad_(False)
        self._banned = torch.zeros(VOCAB, dtype=torch.bool)
        if draft_vocab is not None:
            self._banned = ~torch.isin(torch.arange(VOCAB), draft_vocab)
        config = copy.deepcopy(self._base.config)
        config.num_hidden_layers = 1
        self._block = AutoModel.from_config(config).requires_grad_(False)
        prefix = planted.names["block"]
        layer = self._block.layers[0]
        layer.load_state_dict({k: planted.tensors[prefix + k] for k in layer.state_dict()})
        self._block.norm.weight.copy_(self._weight("final"))
        if legacy:
            self._block.norm = torch.nn.Identity()

    def greedy(self, prompt, tokens):
        """Return the base's most likely token in the place of each of `tokens`."""
        logits = self._base(torch.tensor([prompt + tokens])).logits[0]
        return logits[len(prompt) - 1 : -1].argmax(-1).tolist()

    def passes(self, prompt, tokens, drafts):
        """Return how many of `tokens` each pass yields, if drafts are the head's best guesses."""
        text = torch.tensor(prompt + tokens)
        hidden = self._base_states(text)
        known, counts = len(prompt) + 1, [1]
        while known < len(text):
            states, count = hidden[: known - 1], 1
            while count <= drafts and known + count < len(text):
                output = self._head(text[1 : known + count - 1], states)[-1:]
                guess = self._base.lm_head(output).masked_fill(self._banned, -torch.inf).argmax()
                if guess != text[known + count - 1]:
                    break
                states, count = torch.cat([states, output]), count + 1
            counts.append(count)
            known += count
        return counts

    def _base_states(self, text):
        model, seen = self._base.model, []
        with model.norm.register_forward_hook(lambda _, x, y: seen.extend([x[0][0], y[0]])):
            model(text[None])
        before_norm, after_norm = seen
        return before_norm if self._planted.family == "mimo" else after_norm

    def _head(self, tokens, states):
        embeds = self._base.get_input_embeddings()(tokens)
        if self._legacy:
            embeds[0] = 0
        halves = [
            F.rms_norm(x, [HIDDEN], self._weight(gain), 1e-5)
            for x, gain in ((embeds, "embed"), (states, "hidden"))
        ]
        joined = torch.cat(halves[::-1] if self._planted.family == "mimo" else halves, dim=-1)
        x = F.linear(joined, self._weight("projection"))
        return self._block(inputs_embeds=x[None], use_cache=False).last_hidden_state[0]

    def _weight(self, name):
        return self._planted.tensors[self._planted.names[name]]
