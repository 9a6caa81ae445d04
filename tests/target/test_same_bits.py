"""On a CPU, a token's logits don't depend on what else is in the pass, or on who computes it."""

import random
from dataclasses import replace

import pytest
import torch

from mtp.target.interface import Tree, prefill
from mtp.target.selection import Targets
from tests import bases, tiny
from tests.target.test_trees import path_to, random_tree


def token_by_token(targets, base, text, first):
    """Return the logits after each of the text's tokens, from the `first` on."""
    torch.set_num_threads(1)
    prompt = bases.prompt_batch(torch.tensor([text[: first + 1]]))
    target = bases.opened(targets, base, prompt, "fused")
    logits = [prefill(target)[0].logits[0]]
    for token in text[first + 1 :]:
        logits.append(target.forward({0: Tree([token], [-1])}, {})[0].logits[0].clone())
        target.commit({0: [0]}, {})
    return logits


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("weights", ["quantised", "float32", "bfloat16"])
@pytest.mark.parametrize("family", bases.FUSED_FAMILIES)
def test_any_drafts_batch_threads_and_division_of_the_prompt(family, weights, seed, threads):
    rng, targets = random.Random(f"{family} {weights} {seed}"), Targets()
    if weights == "quantised":
        base, _ = bases.quantized_base(family, rng.randrange(1000))
    else:
        base = bases.random_base(family, rng.randrange(1000)).to(getattr(torch, weights))
    # Attention's parts begin at multiples of 128, so the first row's trees lie across one.
    lengths = [rng.randint(121, 128), *rng.sample([1, 7, 60, 170], rng.randint(0, 2))]
    texts = [[rng.randrange(tiny.VOCAB) for _ in range(length)] for length in lengths]
    padding = [max(lengths) - length for length in lengths]
    ids = torch.tensor([[0] * count + text for count, text in zip(padding, texts, strict=True)])
    mask = (torch.arange(max(lengths)) >= torch.tensor(padding)[:, None]).long()
    prompt = replace(bases.prompt_batch(ids, mask), chunk=rng.choice([None, 5, 50]))

    torch.set_num_threads(rng.choice([1, 2, 3, 5]))
    # Rows end their prompts at different times, so trees and chunks share passes.
    target, seen, rounds = bases.opened(targets, base, prompt), [[] for _ in texts], 5
    while target.unread() or (rounds := rounds - 1) >= 0:
        rows = [row for row, logits in enumerate(seen) if 0 < len(logits) < 40]
        trees = {n: random_tree(rng, rng.randint(1, 12), target.max_depth(n)) for n in rows}
        paths = {row: path_to(tree, len(tree.tokens) - 1) for row, tree in trees.items()}
        chunks = {row: rng.randint(1, 200) for row in target.unread()}
        for row, output in (target.forward(trees, chunks) if trees or chunks else {}).items():
            seen[row] += output.logits[paths.get(row, [0])]
            texts[row] += [trees[row].tokens[node] for node in paths.get(row, [])]
        target.commit(paths, {})

    for text, logits in zip(texts, seen, strict=True):
        alone = token_by_token(targets, base, text, rng.randrange(len(text) - len(logits) + 1))
        assert torch.equal(torch.stack(logits), torch.stack(alone[-len(logits) :]))
