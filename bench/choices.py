"""Recipes at an equal budget: each run changes one choice, and is scored on the base's answers.

The corpus is that of an `mtp train` run without `--data`, of 600,000 tokens or more.
"""

import argparse
import math
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from mtp.cli.models import load_base, prepare
from mtp.cli.options import add_base_options, add_prompt_options, at_least
from mtp.evaluate.prompts import encoded_sample
from mtp.train.corpus.jobs import SHARD_SHAPES
from mtp.train.corpus.loader import Loader
from mtp.train.corpus.local import LocalGenerator
from mtp.train.corpus.shards import Microbatch, Shard, Text
from mtp.train.distributed import World
from mtp.train.objective.held_out import DRAFTS, measure
from mtp.train.recipe import Recipe
from mtp.train.run.folder import RunFolder
from mtp.train.run.migration import had_copying
from mtp.train.run.trainer import Trainer
from mtp.train.start import continued_head, new_head, trainable_head

SHAPES = len(SHARD_SHAPES)


@dataclass(frozen=True)
class Choice:
    recipe: Recipe = field(default_factory=Recipe)
    shards: range = range(SHAPES)
    share_of_corpus: float = 1.0
    from_last_layer: bool = False


CHOICES = {
    "default": Choice(),
    "short-rows": Choice(shards=range(0, 4 * SHAPES, SHAPES)),
    "fifth-of-corpus": Choice(share_of_corpus=0.2),
    "hard-labels": Choice(Recipe(teacher_temperature=0.001)),
    "no-state-loss": Choice(Recipe(state_weight=0.0)),
    "acceptance-loss": Choice(Recipe(acceptance_weight=1.0)),
    "one-step": Choice(Recipe(step_shares=(1.0,))),
    "five-steps": Choice(Recipe(step_shares=(0.75, 0.25, 0.125, 0.08, 0.05))),
    "wide-mlp": Choice(Recipe(mlp_scale=2.0)),
    "adamw": Choice(Recipe(matrix_optimizer="adamw")),
    "no-copying": Choice(Recipe(copying_weight=0.0)),
    "last-layer": Choice(Recipe(copying_weight=0.0), from_last_layer=True),
}


class PartialLoader(Loader):
    def __init__(self, share, *arguments):
        super().__init__(*arguments)
        self._count = math.ceil(share * len(self))

    def training(self, serial):
        return super().training(serial % self._count)


@torch.no_grad()
def take_last_layer(layer, base):
    """For a base with Llama's module names."""
    block = base.model.layers[-1]
    attention, mlp = block.self_attn, block.mlp
    sources = {
        "attention_gain": [block.input_layernorm],
        "qkv": [attention.q_proj, attention.k_proj, attention.v_proj],
        "attention_out": [attention.o_proj],
        "mlp_gain": [block.post_attention_layernorm],
        "gate_up": [mlp.gate_proj, mlp.up_proj],
        "down": [mlp.down_proj],
    }
    for name, modules in sources.items():
        getattr(layer, name).copy_(torch.cat([module.weight for module in modules]))


def trained(base, corpus, choice, steps, seed, init):
    torch.manual_seed(seed)
    head = continued_head(base, init) if init else new_head(base, choice.recipe)
    if init:
        head.set_draft_vocab(None)
        choice = replace(choice, recipe=choice.recipe.for_adapting(had_copying(head.config)))
    if choice.from_last_layer:
        rope = {"rope_parameters": base.config.rope_parameters, "rope_interleaved": False}
        head = trainable_head(replace(head.config, **rope), head.embeddings, head.output)
    shards = [Shard(corpus / f"{index:05}.safetensors") for index in choice.shards]
    loader = PartialLoader(choice.share_of_corpus, shards, choice.recipe, seed, head.output.device)
    trainer = Trainer(head, loader, choice.recipe, math.inf, seed, World())
    if not init:
        trainer.start()
    if choice.from_last_layer:
        take_last_layer(head.layer_at(0), base)
    for left in range(steps, 0, -1):
        trainer.step(left)
    return head


def answers(base, prompts, new_tokens):
    asked = [Text(ids, [False] * len(ids)) for ids in prompts]
    for text in LocalGenerator(base).answer(asked, new_tokens, 0.0, 0, math.inf):
        parts = torch.tensor(text.tokens), text.hidden.float(), torch.tensor(text.written)
        padded = (torch.cat([x, x.new_zeros(DRAFTS + 1, *x.shape[1:])]) for x in parts)
        yield Microbatch(*(x[None].to(base.device) for x in padded))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_base_options(parser)
    add_prompt_options(parser)
    parser.add_argument("--run", type=Path, required=True, help="the --out of `mtp train`")
    parser.add_argument("--steps", type=at_least(1), default=50)
    parser.add_argument("--seed", type=at_least(0), default=0)
    parser.add_argument("--choices", nargs="+", choices=CHOICES, default=list(CHOICES))
    parser.add_argument("--init", metavar="HEAD", help="continue from it; its shape stays")
    arguments = parser.parse_args()
    base, tokenizer = load_base(prepare(arguments))
    sample = encoded_sample(arguments.prompts, arguments.sample, tokenizer, arguments.raw)
    texts = list(answers(base, [ids for _, ids in sample], arguments.max_new_tokens))
    corpus = RunFolder(arguments.run).corpus
    for name in arguments.choices:
        started = time.process_time()
        options = arguments.steps, arguments.seed, arguments.init
        head = trained(base, corpus, CHOICES[name], *options)
        seconds = time.process_time() - started
        per_pass = measure([head], texts)[0].tokens_per_pass
        print(f"{name:16} {per_pass:.3f} tokens per pass, {seconds:.0f} CPU seconds", flush=True)


if __name__ == "__main__":
    main()
