"""Training's choices at an equal budget: each run changes one, and is scored on the base's answers.

The corpus is that of an `mtp train` run without `--data`, of 600,000 tokens or more.
"""

import argparse
import math
import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

from mtp.cli.base_model import load_base
from mtp.cli.options import add_base_options, add_prompt_options, at_least
from mtp.evaluate.prompts import encoded_sample
from mtp.head.module import Head
from mtp.train.author import Author
from mtp.train.corpus import Shard, Text
from mtp.train.folder import RunFolder
from mtp.train.hardware import free_bytes
from mtp.train.jobs import SHARD_SHAPES
from mtp.train.pieces import Pieces
from mtp.train.start import new_head
from mtp.train.team import Team
from mtp.train.trainer import Trainer
from mtp.train.unroll import Chains

DRAFTS = 3
SHAPES = len(SHARD_SHAPES)


@dataclass(frozen=True)
class Choice:
    patches: dict = field(default_factory=dict)  # of names in mtp.train
    shards: range = range(SHAPES)
    share_of_pieces: float = 1.0
    from_last_layer: bool = False


def adamw(matrices, lr, weight_decay):
    return torch.optim.AdamW(matrices, lr, betas=(0.9, 0.95), weight_decay=weight_decay)


NO_COPYING = {"start.start_copying": lambda *arguments: None, "loss.COPYING_WEIGHT": 0.0}
CHOICES = {
    "default": Choice(),
    "short-rows": Choice(shards=range(0, 4 * SHAPES, SHAPES)),
    "fifth-of-corpus": Choice(share_of_pieces=0.2),
    "hard-labels": Choice({"loss.TEACHER_TEMPERATURE": 0.001}),
    "no-state-loss": Choice({"loss.STATE_WEIGHT": 0.0}),
    "one-step": Choice({"loss.STEP_SHARES": (1.0,)}),
    "adamw": Choice({"trainer.Muon": adamw}),
    "no-copying": Choice(NO_COPYING),
    "last-layer": Choice(NO_COPYING, from_last_layer=True),
}


class FewerPieces(Pieces):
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


def trained(base, corpus, choice, steps, seed):
    torch.manual_seed(seed)
    head = new_head(base)
    if choice.from_last_layer:
        rope = {"rope_parameters": base.config.rope_parameters, "rope_interleaved": False}
        head = Head(replace(head.config, **rope), head.embeddings, head.output)
    shards = [Shard(corpus / f"{index:05}.safetensors") for index in choice.shards]
    pieces = FewerPieces(choice.share_of_pieces, shards, seed, base.device)
    with ExitStack() as stack:
        for name, value in choice.patches.items():
            stack.enter_context(patch(f"mtp.train.{name}", value))
        trainer = Trainer(head, pieces, steps, seed, Team(), is_repair=False)
        trainer.start()
        if choice.from_last_layer:
            take_last_layer(head.layer_at(0), base)
        for left in range(steps, 0, -1):
            trainer.step(left)
    return head


def answers(base, tokenizer, arguments):
    author = Author(base, free_bytes(base.device, 1))
    sample = encoded_sample(arguments.prompts, arguments.sample, tokenizer, arguments.raw)
    prompts = [Text(ids, [False] * len(ids)) for _, ids in sample]
    return author.with_states(author.answer(prompts, arguments.max_new_tokens, math.inf), math.inf)


@torch.no_grad()
def count_passes(head, text):
    """Count the passes that decoding would take, from the drafts at every place in the answer."""
    device, length, count = head.output.device, len(text.tokens), sum(text.written)
    tokens = torch.tensor([text.tokens + [0] * (DRAFTS + 1)], device=device)
    hidden = torch.nn.functional.pad(text.hidden.to(device).float(), (0, 0, 0, DRAFTS + 1))
    chains = Chains(head, tokens, hidden[None], torch.arange(tokens.shape[1], device=device)[None])
    starts = torch.arange(length - count - 1, length - 1, device=device)
    right = [
        head.logits(chains.step((starts - starts[0] * bool(step))[None])[0]).argmax(-1)
        == tokens[0, starts + step + 2]
        for step in range(DRAFTS)
    ]
    accepted = torch.stack(right).cumprod(0).sum(0).tolist()
    known = passes = 1
    while known < count:
        known, passes = known + accepted[known - 1] + 1, passes + 1
    return passes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_base_options(parser)
    add_prompt_options(parser)
    parser.add_argument("--run", type=Path, required=True, help="the --out of `mtp train`")
    parser.add_argument("--steps", type=at_least(1), default=50)
    parser.add_argument("--seed", type=at_least(0), default=0)
    parser.add_argument("--choices", nargs="+", choices=CHOICES, default=list(CHOICES))
    arguments = parser.parse_args()
    base, tokenizer = load_base(arguments)
    texts = answers(base, tokenizer, arguments)
    tokens = sum(sum(text.written) for text in texts)
    train = partial(trained, base, RunFolder(arguments.run).corpus)
    for name in arguments.choices:
        started = time.process_time()
        head = train(CHOICES[name], arguments.steps, arguments.seed)
        seconds = time.process_time() - started
        per_pass = tokens / sum(count_passes(head, text) for text in texts)
        print(f"{name:16} {per_pass:.3f} tokens per pass, {seconds:.0f} CPU seconds", flush=True)


if __name__ == "__main__":
    main()
