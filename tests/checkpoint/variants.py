"""The ways in which one checkpoint gets stored. Names are spelled apart from the product's."""

import json
import re

import torch
from safetensors.torch import save_file

from tests import reference, tiny

BLOCK = "model.mtp_block.0."
DOWN = BLOCK + "mlp.down_proj.weight"
PROJECTION = "model.mtp_linear_proj.0.weight"
EMBEDDINGS = "model.embed_tokens.weight"
TOKENS, STATES = tiny.random_ids(1, 7), tiny.random_hidden(1, 7)


def logits(head):
    return head.logits(head(TOKENS, STATES.to(head.output.dtype)))[0].double()


def reference_logits(tensors, output=None):
    output = tensors.get("lm_head.weight", tensors[EMBEDDINGS]) if output is None else output
    return reference.layer_output(tensors, TOKENS[0], STATES[0]) @ output.double().T


def assert_same_logits(head, expected):
    torch.testing.assert_close(logits(head), expected, atol=2e-5, rtol=0)


def _stacked(parts, whole):
    def change(tensors):
        tensors = dict(tensors)
        for kind in ("weight", "bias"):
            if f"{BLOCK}{parts[0]}.{kind}" in tensors:
                stored = [tensors.pop(f"{BLOCK}{part}.{kind}") for part in parts]
                tensors[f"{BLOCK}{whole}.{kind}"] = torch.cat(stored)
        return tensors

    return change


def _renamed(pattern, replacement):
    return lambda tensors: {re.sub(pattern, replacement, n): t for n, t in tensors.items()}


def _zero_biases(tensors):
    matrices = {n: t for n, t in tensors.items() if "mtp_" in n and t.ndim == 2}
    return tensors | {n.replace("weight", "bias"): torch.zeros(len(t)) for n, t in matrices.items()}


def _padded(tensors):
    return tensors | {EMBEDDINGS: torch.cat([tensors[EMBEDDINGS], torch.zeros(60, tiny.HIDDEN)])}


# Any of these can follow the ones before it.
CONTENTS = {
    "padded vocabulary": _padded,
    "lm_head as a copy": lambda t: t | {"lm_head.weight": t[EMBEDDINGS].clone()},
    "only lm_head": _renamed("model.embed_tokens", "lm_head"),
    "zero biases": _zero_biases,
    "inv_freq": lambda t: t | {BLOCK + "self_attn.rotary_emb.inv_freq": torch.ones(8)},
    "stacked qkv": _stacked([f"self_attn.{part}_proj" for part in "qkv"], "self_attn.qkv_proj"),
    "stacked gate_up": _stacked(["mlp.gate_proj", "mlp.up_proj"], "mlp.gate_up_proj"),
    "transposed": lambda t: t | {PROJECTION: t[PROJECTION].T.contiguous()},
    "float64": lambda tensors: {name: t.double() for name, t in tensors.items()},
    "vllm's names": _renamed(r"(mtp_\w+)\.0\.", r"layers.2.\1."),
    "base_layer": _renamed(r"(o_proj)\.", r"\1.base_layer."),
}
PREFIXES = {
    "no prefix": _renamed(r"^model\.", ""),
    "decoder": _renamed(r"^model\.", "decoder."),
    "module": _renamed("^", "module."),
    "compiled": _renamed("^", "_orig_mod."),
    "peft": _renamed("^", "base_model.model."),
    "language_model outside": _renamed("^", "language_model."),
    "language_model inside": _renamed(r"^model\.", "model.language_model."),
    "several": _renamed("^", "module._orig_mod.base_model.model."),
}


def is_head(name):
    return "mtp_" in name


def write_index(folder, places, name="model.safetensors.index.json"):
    (folder / name).write_text(json.dumps({"metadata": {}, "weight_map": places}))


def _shards(save, suffix, index):
    def write(folder, tensors):
        places = {name: f"part-{i % 3}.{suffix}" for i, name in enumerate(tensors)}
        for file in set(places.values()):
            save({name: t for name, t in tensors.items() if places[name] == file}, folder / file)
        write_index(folder, places, index)

    return write


def _apart(listed, head_file="head.safetensors"):
    def write(folder, tensors):
        places = {name: head_file if is_head(name) else "rest.safetensors" for name in tensors}
        for file in set(places.values()):
            save_file({n: t for n, t in tensors.items() if places[n] == file}, folder / file)
        write_index(folder, {n: file for n, file in places.items() if listed or not is_head(n)})

    return write


def _beside(folder, tensors):
    tiny.write_tensors(folder, {name: t for name, t in tensors.items() if not is_head(name)})
    save_file({name: t for name, t in tensors.items() if is_head(name)}, folder / "mtp.safetensors")


FILES = {
    "single": tiny.write_tensors,
    "sharded": _shards(save_file, "safetensors", "model.safetensors.index.json"),
    "own shard": _apart(listed=True),
    "unlisted shard": _apart(listed=False),
    "stale index": _apart(listed=False, head_file="rest.safetensors"),
    "side file": _beside,
    "bin": lambda folder, t: torch.save(t, folder / "pytorch_model.bin"),
    "old bin": lambda folder, t: torch.save(
        {"state_dict": t, "step": 3},
        folder / "pytorch_model.bin",
        _use_new_zipfile_serialization=False,
    ),
    "sharded bin": _shards(torch.save, "bin", "pytorch_model.bin.index.json"),
}


def write(folder, config, tensors, files="single"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    FILES[files](folder, tensors)
    return folder
