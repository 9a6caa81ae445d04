"""A training run from start to finish, in a folder that it can resume from."""

import json
import math
import time
import warnings
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from rich.filesize import decimal
from rich.progress import Progress
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from mtp.checkpoint.base import fields_from_base, shared_matrices
from mtp.checkpoint.finding import find_head
from mtp.head.config import HeadConfig
from mtp.head.module import Head
from mtp.train.corpus.builder import Corpus, CorpusBuilder
from mtp.train.corpus.loader import Loader
from mtp.train.corpus.local import LocalGenerator
from mtp.train.distributed import World
from mtp.train.hardware import free_bytes
from mtp.train.recipe import Recipe
from mtp.train.run import result
from mtp.train.run.estimate import check_base, training_bytes
from mtp.train.run.folder import HEAD_FILES, RunFolder
from mtp.train.run.identity import claim
from mtp.train.run.loop import TrainingLoop
from mtp.train.run.migration import had_copying, stored_recipe
from mtp.train.run.report import RECORD_FILE, Invocation
from mtp.train.run.trainer import Trainer
from mtp.train.settings import Settings
from mtp.train.start import continued_head, new_head, trainable_head

CORPUS_SHARE = 0.45  # of the time that is left once the base has loaded
_EXIT_SECONDS = 5.0  # for Python to unload torch, on a busy machine too
_ALONE = World()


@dataclass(frozen=True)
class Outcome:
    record: dict[str, Any] | None  # as in RECORD_FILE; None if the run had finished before


def train(
    base: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    path: Path,
    settings: Settings,
    invocation: Invocation,
    progress: Progress,
    world: World = _ALONE,
) -> Outcome | None:
    """Write a corpus, train a head on it, and save that in `path`. One process gets the outcome."""
    check_base(base)
    _warn_of_bias(base)
    folder, deadline = RunFolder(path), settings.deadline - _EXIT_SECONDS
    generator = LocalGenerator(base, world.on_this_machine)
    signature = generator.signature()
    with folder.locked() if world.is_main else nullcontext():
        if world.is_main:
            claim(folder, base, signature, settings)
        world.all_gather(None)
        if not folder.manifest.exists():
            raise FileNotFoundError(
                f"this machine can't see the run in {path}; give an --out on a disk that all "
                "machines share"
            )
        if folder.is_finished():
            return Outcome(None) if world.is_main else None
        folder.check_head_is_ours()
        manifest, state = folder.read(), folder.read_state()
        if state is None:
            (head, recipe), fixed = _first_head(base, settings), None
        else:
            head, recipe = _resumed_head(base, state), stored_recipe(manifest)
            fixed = Corpus(manifest["shards"], manifest["is_cut_short"])
        settings = replace(settings, recipe=recipe)
        _check_memory(head, settings, world)

        size, now = head.config.hidden_size, time.monotonic()
        builder = CorpusBuilder(generator, tokenizer, size, settings, folder.corpus)
        corpus = builder.write(now + CORPUS_SHARE * (deadline - now), world, progress, fixed)
        shards = builder.open(corpus)
        loader = Loader(shards, recipe, settings.seed, head.output.device)
        if not (len(loader) and (held_out := loader.held_out())):
            raise _too_little_text(settings)
        if world.is_main:
            folder.note(**corpus._asdict(), recipe=asdict(recipe), is_finished=False)
        data = result.data_used(shards, settings.data) if world.is_main else None

        epochs = math.inf if settings.fills_time and corpus.is_cut_short else settings.epochs
        trainer = Trainer(head, loader, recipe, epochs, settings.seed, world)
        loop = TrainingLoop(trainer, held_out, folder, world)
        loop.begin(state, settings.init is not None, deadline)
        del state
        counts, size = trainer.token_counts, recipe.draft_vocab_size
        head.set_draft_vocab(result.draft_vocab(counts, size, generator.end_ids, loop.initial))
        loop.run(deadline, progress)
        trainer.release()
        if not world.is_main:
            return None

        if not trainer.steps_done:
            if any((path / name).exists() for name in HEAD_FILES):
                raise ValueError(
                    f"the time was up before the first step, so the head in {path} is left as it "
                    "is; run the command again with more --minutes"
                )
            warnings.warn(
                "The time was up before the first step, so this head has its starting weights. "
                "Run the command again with more --minutes to train it.",
                stacklevel=1,
            )
        head, figures = result.choose_head(head, loop, held_out, deadline - loop.saving_seconds)
        record = {
            "command": invocation.command,
            "corpus_tokens": sum(sum(shard.lengths()) for shard in shards),
            "data": data,
            "steps": trainer.steps_done,
            "epochs": round(trainer.epochs_done, 1),
            "precision": str(trainer.dtype).removeprefix("torch."),
            **figures,
            "recipe": asdict(recipe),
            "curve": [asdict(point) for point in loop.curve],
        }
        result.save(head, record, invocation, folder)
        folder.note(is_finished=trainer.share_done >= 1)
        return Outcome(record)


def _first_head(base: PreTrainedModel, settings: Settings) -> tuple[Head, Recipe]:
    """Return the head that training starts with, and the recipe that suits it."""
    if settings.init is None:
        with torch.random.fork_rng(_gpus(base)):
            torch.manual_seed(settings.seed)
            return new_head(base, settings.recipe), settings.recipe
    head = continued_head(base, settings.init)
    has_copying = had_copying(head.config)
    with suppress(KeyError, OSError, TypeError, ValueError):  # Only `mtp train` records a recipe.
        if (source := find_head(settings.init).checkpoint.folder).has(RECORD_FILE):
            record = json.loads(source.fetch(RECORD_FILE).read_bytes())
            has_copying = record["recipe"]["copying_weight"] > 0
    return head, settings.recipe.for_adapting(has_copying)


def _gpus(base: PreTrainedModel) -> set[torch.device]:
    return {parameter.device for parameter in base.parameters() if parameter.is_cuda}


def _resumed_head(base: PreTrainedModel, state: dict[str, Any]) -> Head:
    """A run goes on with the head that it began with, whatever a new head would be today."""
    matrices = shared_matrices(base)
    name = fields_from_base(base, matrices)["base_model"]
    return trainable_head(replace(HeadConfig(**state["config"]), base_model=name), *matrices)


def _check_memory(head: Head, settings: Settings, world: World) -> None:
    device = head.output.device
    needed, free = training_bytes(head.config, settings), free_bytes(device, world.on_this_machine)
    if needed > free:
        raise ValueError(
            f"training needs about {decimal(round(needed))} on {device} beside the model and the "
            f"head, and {decimal(free)} are free; free some, or load the model with --load-in-4bit "
            "or a --device-map that leaves room there. --dry-run gives the sizes"
        )


def _too_little_text(settings: Settings) -> ValueError:
    remedies = ["more --minutes"] * (settings.deadline < math.inf)
    remedies += ["more or shorter records in --data"] * bool(settings.data)
    return ValueError(
        "the corpus has too little text both to train on and to hold out; give "
        + " or ".join(remedies or ["more --tokens"])
    )


def _warn_of_bias(base: PreTrainedModel) -> None:
    bias = getattr(base.get_output_embeddings(), "bias", None)
    if bias is not None and (bias.is_meta or bias.any()):
        warnings.warn(
            "The model's output layer has a bias, which a head leaves out. The text will be the "
            "same, but fewer drafts may be accepted than the held-out figures say.",
            stacklevel=1,
        )
