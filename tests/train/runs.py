"""Tiny training runs."""

import json
from dataclasses import replace

import torch
from rich.progress import Progress
from safetensors.torch import load_file

import mtp
from mtp.train.corpus.shards import Shard
from mtp.train.run.pipeline import train
from mtp.train.run.report import Invocation
from mtp.train.settings import Settings
from tests import tiny

SMALL = Settings(tokens=2000, epochs=3, seed=0)
CPU = torch.device("cpu")


def short_model(model_type="llama", **settings):
    """Its rows are short, and so take few passes to write."""
    return tiny.guessable_model(model_type, **{"max_position_embeddings": 64} | settings)[0]


def train_tiny(folder, base=None, tokenizer=None, **changes):
    """Return the run's record, or None if it had finished."""
    base, tokenizer = base or short_model(), tokenizer or tiny.byte_tokenizer()
    settings, invocation = replace(SMALL, **changes), Invocation("the command", "MODEL")
    return train(base, tokenizer, folder, settings, invocation, Progress(disable=True)).record


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def weights(folder):
    return load_file(folder / "model.safetensors")


def tokens_per_pass(base, folder):
    head = mtp.load_head(base, folder)
    out = mtp.generate(base, head, tiny.random_ids(1, 5), 3, lookup=False, max_new_tokens=40)
    return out.stats.tokens_per_pass


def shards(folder):
    return [Shard(path) for path in sorted((folder / "run/corpus").iterdir())]


def stored_texts(folder):
    """Return the corpus's texts, each as a row without padding."""
    texts = []
    for shard in shards(folder):
        lengths = shard.lengths()
        rows = shard.read(0, len(lengths), CPU)
        for row, length in enumerate(lengths):
            assert not rows.written[row, length:].any()
            texts.append(type(rows)(*(part[row, :length] for part in vars(rows).values())))
    return texts
