"""What earlier releases stored. Nothing else knows of it.

Run format 1 had shards of [rows, length] tensors, and a state of steps, weights and momentum.
Format 2 had flat shards, but held texts out by their place, and recorded neither the recipe nor
which files it had written. A run that began in format 1 and went on in format 2 has some of each,
so every file is judged by its own contents. That also lets a migration that was killed go on.
"""

import json
import math
from contextlib import suppress
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import PreTrainedModel

from mtp.checkpoint.base import fields_from_base
from mtp.head.config import STATIC_ROPE_TYPES, HeadConfig
from mtp.head.folder import WEIGHTS_FILE, stored_views
from mtp.train.corpus.loader import cut
from mtp.train.corpus.shards import Shard, Text, opened, write_shard
from mtp.train.recipe import Recipe
from mtp.train.run.folder import HEAD_FILES, RUN_FORMAT_VERSION, RunFolder, digest
from mtp.train.run.report import CURVE_FILE, RECORD_FILE

_RECIPE = Recipe(
    rope_theta=1e12,
    start_tokens=36_000,
    draft_vocab_size=16384,
    step_shares=(0.75, 0.25, 0.125),
    candidate_tokens=4096,
    teacher_temperature=0.7,
    state_weight=2.0,
    copying_weight=0.3,
    longest_jump=2048,
    learning_rate=3e-3,
    adapting_rate=6e-4,
    weight_decay=0.1,
    warmup_steps=10,
    decay_share=0.7,
    microbatch_tokens=768,
    microbatches=4,
)
# Format 3 may record these. `mtp train` never varied them, and still does as they say.
_RETIRED = ("mlp_scale", "acceptance_weight", "matrix_optimizer")
_HELD_OUT_SHARDS, _HELD_OUT_MICROBATCHES = 6, 2


def with_new_fields(manifest: dict[str, Any]) -> dict[str, Any]:
    """Add the fields that format 1 lacked, as they are before anything has happened."""
    unset = {"init": None, "shards": None, "recipe": None, "is_cut_short": False}
    return {**unset, "data": [], "is_finished": False, "outputs": {}} | manifest


def stored_recipe(manifest: dict[str, Any]) -> Recipe:
    values = {name: value for name, value in manifest["recipe"].items() if name not in _RETIRED}
    values["step_shares"] = tuple(values["step_shares"])
    return Recipe(**values)


def had_copying(config: HeadConfig) -> bool:
    """Tell it of a head without a recorded recipe: only those that copy were given this RoPE."""
    return bool(config.rope_parameters["rope_theta"] == _RECIPE.rope_theta)


def migrate(folder: RunFolder, base: PreTrainedModel) -> None:
    """Bring a locked run to the current format. The manifest changes last."""
    manifest = with_new_fields(folder.read())
    if manifest["format_version"] == RUN_FORMAT_VERSION:
        return
    for leftover in (*folder.corpus.glob("*.partial"), *folder.corpus.glob(".tmp*")):
        leftover.unlink()
    paths = sorted(path for path in folder.corpus.glob("*.safetensors") if path.stem.isdecimal())
    for place, path in enumerate(paths):
        _migrate_shard(path, holds_out=place < _HELD_OUT_SHARDS)
    ours = [CURVE_FILE, RECORD_FILE]  # A model card is the only one that people edit.
    if (state := folder.read_state()) is not None:
        state = _migrated_state(state, base, [Shard(path) for path in paths], manifest["epochs"])
        folder.write_state(state)
        config = HeadConfig(**state["config"])
        recipe = _RECIPE.for_adapting(had_copying(config))
        rate = recipe.learning_rate if manifest["init"] else _RECIPE.learning_rate
        manifest["recipe"] = asdict(recipe) | {"learning_rate": rate}
        manifest["shards"] = manifest["shards"] or [int(path.stem) for path in paths]
        manifest["is_finished"] = state["share_done"] >= 1 and _is_recorded(folder, state)
        ours += HEAD_FILES * _is_saved(folder, config, state["best"] or state["head"])
    files = [folder.path / name for name in ours]
    manifest["outputs"] = {file.name: [digest(file)] for file in files if file.is_file()}
    folder.note(**manifest | {"format_version": RUN_FORMAT_VERSION})


def _migrate_shard(path: Path, holds_out: bool) -> None:
    with opened(path) as file:
        if "held_out" in (names := file.keys()):
            return
        source = (file.metadata() or {}).get("source", "")
        stored = {name: file.get_tensor(name).clone() for name in names}
    columns = [stored[name] for name in ("tokens", "written", "hidden") if name in stored]
    if "lengths" in stored:
        columns = [column.split(stored["lengths"].tolist()) for column in columns]
    lengths = [len(tokens) for tokens in columns[0]]
    held = _held_out_rows(lengths) if holds_out else range(0)
    texts = [
        Text(tokens.tolist(), written.tolist(), next(iter(hidden), None), is_held_out=row in held)
        for row, (tokens, written, *hidden) in enumerate(zip(*columns, strict=True))
    ]
    write_shard(path, texts, "hidden" in stored, source, int(stored.get("fulfils", 0)))


def _held_out_rows(lengths: list[int]) -> range:
    """Those were the middle microbatches, or the first ones if all rows had one length."""
    bounds = [0]
    for row, length in enumerate(lengths):
        if row - bounds[-1] >= max(1, min(_RECIPE.microbatch_tokens // length, len(lengths) // 2)):
            bounds.append(row)
    held = min(_HELD_OUT_MICROBATCHES, len(bounds) // 2)
    first = 0 if lengths[0] == lengths[-1] else (len(bounds) - held) // 2
    return range(bounds[first], [*bounds, len(lengths)][first + held])


def _migrated_state(
    state: dict[str, Any], base: PreTrainedModel, shards: list[Shard], epochs: int
) -> dict[str, Any]:
    size, per_step = _RECIPE.microbatch_tokens, _RECIPE.microbatches
    if "config" not in state:
        bounds = (cut(shard.lengths()[: shard.first_held_out], size) for shard in shards)
        steps = math.ceil(epochs * sum(len(list(pairwise(b))) for b in bounds) / per_step)
        done = per_step * state["steps_done"]
        state |= {"pieces_done": done, "tokens_done": done * size, "curve": [], "losses": []}
        state |= {"share_done": min(1.0, state["steps_done"] / max(steps, 1))}
        state |= {"config": asdict(_first_config(base)), "best": {}, "best_step": 0}
    if "pieces_done" in state:
        state["microbatches_done"] = state.pop("pieces_done")
    return {"initial": None} | state


def _first_config(base: PreTrainedModel) -> HeadConfig:
    """In format 1, a head was shaped like the base's blocks, RoPE included."""
    fields = fields_from_base(base)
    rope = fields["rope_parameters"]
    if rope.get("rope_type") not in STATIC_ROPE_TYPES or rope.get("partial_rotary_factor", 1) != 1:
        del fields["rope_parameters"]
    return HeadConfig(**fields)


def _is_recorded(folder: RunFolder, state: dict[str, Any]) -> bool:
    with suppress(AttributeError, OSError, ValueError):
        record = json.loads((folder.path / RECORD_FILE).read_bytes())
        return (record.get("steps"), record.get("curve", [])) == (
            state["steps_done"],
            state["curve"],
        )
    return False


def _is_saved(folder: RunFolder, config: HeadConfig, weights: dict[str, torch.Tensor]) -> bool:
    with suppress(KeyError, OSError, SafetensorError):
        saved = load_file(folder.path / WEIGHTS_FILE)
        views = stored_views(config, weights).items()
        return all(torch.equal(saved[name], view.to(saved[name].dtype)) for name, view in views)
    return False
