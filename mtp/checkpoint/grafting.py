"""Putting a head back into a copy of a checkpoint that lost it, under its family's names."""

import json
import shutil
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from mtp.checkpoint.files import INDEX_SUFFIX, Checkpoint
from mtp.checkpoint.formats import FLOAT_TYPES, is_pickle
from mtp.checkpoint.identity import compare
from mtp.checkpoint.reading import StoredHead, stored_embeddings
from mtp.checkpoint.schemes import head_tensors, is_named, unwrapped
from mtp.checkpoint.settings import (
    LAYER_COUNT_KEYS,
    blaming,
    model_type_of,
    native_fields,
    text_settings,
)
from mtp.errors import CheckpointError
from mtp.head.config import CONVENTIONS, HeadConfig
from mtp.head.families import FAMILIES
from mtp.head.families.ernie import ERNIE_IN_VLLM
from mtp.head.families.family import Family
from mtp.head.folder import CONFIG_FILE, WEIGHTS_FILE, stored_views
from mtp.head.names import BASE_NORM

# An engine takes these from the model's config and its own code, so the head can't differ.
_MUST_AGREE = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "qkv_bias",
    *CONVENTIONS["ernie"],
    "embedding_scale",
    "qk_norm",
    "attention_gate",
    "zero_centered_gains",
    "block_config",
)
# A fine-tune may have changed these on purpose, as when it extends the context.
_FOLLOW_THE_MODEL = ("rope_parameters", "rms_norm_eps", "hidden_before_norm")
_TRAINING_STATE = ("optimizer", "scheduler", "scaler", "rng_state", "training_args")
_WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", INDEX_SUFFIX)


def graft(head: StoredHead, target: Checkpoint, out: Path) -> Family:
    """Fill the empty folder `out` with `target`'s files and `head`; return the names used."""
    family = _family_for(target, head.config)
    head = _without_zero_biases(head, family)
    with blaming(f"{target.source}: {CONFIG_FILE}"):
        native = HeadConfig(
            **native_fields(target.source, target.config, family), **family.settings
        )
    _check_fit(head, target, native)
    for name, file in target.listed.items():
        target.describe(name, file)
    tensors = _head_tensors(head, target, family)
    notes = [*_other_weights(head, target, family), *_other_settings(head, target, native)]

    _write_weights(target, tensors, out)
    shards = set(target.listed.values())
    for name in target.folder.names():
        is_weights = name.endswith(_WEIGHTS_SUFFIXES) and not name.startswith("adapter_model.")
        if name != CONFIG_FILE and not is_weights:
            shutil.copyfile(target.folder.fetch(name), out / name)
        elif is_weights and name not in shards and not _is_dispensable(name):
            notes.append(f"has weights outside its index, in {name}, which is not copied")
    _write_json(out / CONFIG_FILE, _declaring(target.config, head.config, family))
    for note in notes:
        warnings.warn(f"{target.source} {note}.", stacklevel=2)
    return family


def _declaring(stored: dict[str, Any], config: HeadConfig, family: Family) -> dict[str, Any]:
    """Return a model's config with the head's number of layers, among its text settings."""
    if isinstance(inner := stored.get("text_config"), dict):
        return stored | {"text_config": _declaring(inner, config, family)}
    keys = [key for key in LAYER_COUNT_KEYS if key in stored] + [family.layer_count_key]
    return stored | dict.fromkeys(keys, config.num_nextn_predict_layers)


def _is_dispensable(name: str) -> bool:
    return name.endswith(INDEX_SUFFIX) or name.startswith((*_TRAINING_STATE, "._"))


def _family_for(target: Checkpoint, config: HeadConfig) -> Family:
    if not target.listed:
        raise CheckpointError(f"{target.source} has shards but no index; copy it again")
    if target.is_one_shard():
        raise CheckpointError(f"{target.source} is one shard of a model; give the model's folder")
    # A shard is copied whole, and engines load all that is in it, listed or not.
    shards = sorted(set(target.listed.values()))
    names = [name for file in shards if target.folder.has(file) for name in target.header(file)]
    if name := next(iter(head_tensors([*target.listed, *names])), None):
        raise CheckpointError(
            f"{target.source} already has a head (tensor {name!r}); to use another one with it, "
            "pass --head or mtp.load_head(model, HEAD)"
        )
    model_type = model_type_of(target.config)
    fitting = [f for f in FAMILIES if model_type in f.model_types and f is not ERNIE_IN_VLLM]
    if fitting:
        return min(fitting, key=lambda family: bool(family.block) != bool(config.block_config))
    raise CheckpointError(
        f"{target.source}: no engine looks for a head inside a model of type {model_type!r}; keep "
        "the head in its own folder, and pass that with --head or in vLLM's speculative_config"
    )


def _without_zero_biases(head: StoredHead, family: Family) -> StoredHead:
    biases = [key for key in head.state if key.endswith(".qkv_bias")]
    if family.settings.get("qkv_bias") or any(head.state[key].any() for key in biases):
        return head
    state = {key: tensor for key, tensor in head.state.items() if key not in biases}
    return replace(head, config=replace(head.config, qkv_bias=False), state=state)


def _check_fit(head: StoredHead, target: Checkpoint, native: HeadConfig) -> None:
    for name in _MUST_AGREE:
        if (ours := getattr(head.config, name)) != (theirs := getattr(native, name)):
            raise CheckpointError(
                f"the head has {name} {ours}, but inside {target.source} it would run with "
                f"{theirs}; graft the head that this model first came with"
            )
    settings = text_settings(target.config)
    stored = settings.get("dtype") or settings.get("torch_dtype")
    for dtype in (dtype for dtype in FLOAT_TYPES.values() if str(dtype) == f"torch.{stored}"):
        for key, tensor in head.state.items():
            if max(abs(float(extreme)) for extreme in tensor.aminmax()) > torch.finfo(dtype).max:
                raise CheckpointError(
                    f"the head's {key} overflows {stored}, in which an engine would load "
                    f"{target.source}; save that model in bfloat16"
                )


def _head_tensors(head: StoredHead, target: Checkpoint, family: Family) -> dict[str, Tensor]:
    state = {
        key: tensor.roll(len(tensor), dims=1)
        if family.names.hidden_first and key.endswith(".projection")
        else tensor
        for key, tensor in head.state.items()
    }
    names, first = family.names, 0
    if names.follows_base_layers:
        with blaming(f"{target.source}: {CONFIG_FILE} lacks a number of layers"):
            first = int(text_settings(target.config)["num_hidden_layers"])
    tensors = stored_views(head.config, state, names, first)
    tensors.pop(BASE_NORM, None)
    # Engines may load these from the head's layer. They must be this model's own.
    sources = (("embed_tokens.weight",), ("lm_head.weight", "embed_tokens.weight"))
    for repeated, plain in zip(names.repeated, sources, strict=False):
        found = (name for wanted in plain for name in target.listed if is_named(name, wanted))
        if name := next(found, None):
            tensors[repeated.format(layer=first)] = target.read(name, target.listed[name]).clone()
    return tensors


def _other_weights(head: StoredHead, target: Checkpoint, family: Family) -> Iterator[str]:
    config = head.config
    embeddings = stored_embeddings(target, target.listed, config.hidden_size)
    if embeddings is not None:
        kinship = compare(config.base_fingerprint, embeddings, config.vocab_size)
        if kinship in ("tuned", "other"):
            yield "has other weights than the head's model, so fewer drafts may be accepted"
    norm = unwrapped(BASE_NORM)
    for name, file in target.listed.items() if family.names.final_gain == BASE_NORM else ():
        if is_named(name, norm):
            gain, own = target.read(name, file).float(), head.state["final_gain"].float()
            if gain.shape != own.shape or not torch.allclose(gain, own, rtol=2**-7):
                yield "has another final norm, which takes the place of the head's"


def _other_settings(head: StoredHead, target: Checkpoint, native: HeadConfig) -> Iterator[str]:
    for name in _FOLLOW_THE_MODEL:
        if (ours := getattr(head.config, name)) != (theirs := getattr(native, name)):
            yield f"has {name} {theirs}, which the head will run with in place of its own {ours}"
    if "quantization_config" in target.config:
        yield "is quantised and the head is not, which an engine may need to be told"
    if head.draft_vocab is not None:
        yield "has no place for the head's draft vocabulary, which is left out"
    if head.config.draft_int8:
        yield "has no place for the head's int8 setting, which is left out"


def _write_weights(target: Checkpoint, tensors: dict[str, Tensor], out: Path) -> None:
    """Copy the shards as they are, and add one. All are renamed, so that no two can clash."""
    files = sorted(set(target.listed.values()))
    as_pickle = is_pickle(files[0])
    whole = Path("pytorch_model.bin" if as_pickle else WEIGHTS_FILE)
    *shards, last = (
        f"{whole.stem}-{number:05}-of-{len(files) + 1:05}{whole.suffix}"
        for number in range(1, len(files) + 2)
    )
    renamed = dict(zip(files, shards, strict=True))
    for file, shard in renamed.items():
        shutil.copyfile(target.folder.fetch(file), out / shard)
    if as_pickle:
        with (out / last).open("wb") as stream:
            torch.save({name: view.clone() for name, view in tensors.items()}, stream)
    else:
        save_file(tensors, out / last, metadata={"format": "pt"})
    places = {name: renamed[file] for name, file in target.listed.items()}
    size = sum((out / shard).stat().st_size for shard in (*shards, last))
    index = {"metadata": {"total_size": size}, "weight_map": places | dict.fromkeys(tensors, last)}
    _write_json(out / (whole.name + INDEX_SUFFIX), index)


def _write_json(path: Path, contents: dict[str, Any]) -> None:
    path.write_text(json.dumps(contents, indent=2) + "\n")
