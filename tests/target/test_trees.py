"""Both targets on random trees, against each path decoded plainly."""

import random
from itertools import product

import pytest
import torch
from torch.testing import assert_close
from transformers import DynamicCache

from mtp.target.interface import Tree, prefill
from mtp.target.selection import Targets
from tests import bases, tiny
from tests.generation.test_against_plain import WINDOWS, padded


def random_tree(rng, size, max_depth):
    parents, depths = [-1], [0]
    for _ in range(size - 1):
        parents.append(rng.choice([i for i, depth in enumerate(depths) if depth < max_depth]))
        depths.append(depths[parents[-1]] + 1)
    return Tree([rng.randrange(tiny.VOCAB) for _ in parents], parents)


def path_to(tree, node):
    return [] if node < 0 else [*path_to(tree, tree.parents[node]), node]


@torch.no_grad()
def follow_random_trees(base, targets, name, seed, rounds=4, most=9, reference=None):
    rng, device, reference = random.Random(seed), base.device, reference or base
    is_recurrent = base.config.model_type in bases.RECURRENT_FAMILIES
    lengths = [rng.choice([1, 5, 26]) for _ in range(rng.randint(1, 3))]
    inputs = padded(lengths, seed)
    texts = [ids[-n:].tolist() for ids, n in zip(inputs["input_ids"], lengths, strict=True)]

    divisor = getattr(base.config, "logits_scaling", 1)

    def check(output, index, text):
        states = reference.model(torch.tensor([text], device=device)).last_hidden_state[0]
        assert_close(output.states[index], states[-1], atol=2e-4, rtol=2e-4)
        assert_close(
            output.logits[index], reference.lm_head(states[-1]) / divisor, atol=2e-4, rtol=2e-4
        )

    prompt = bases.prompt_batch(*(tensor.to(device) for tensor in inputs.values()))
    target = bases.opened(targets, base, prompt, name)
    assert target.takes_trees
    for output, text in zip(prefill(target), texts, strict=True):
        assert len(output.states) == len(text)
        check(output, -1, text)
    certain = lengths.copy()
    for _ in range(rounds):
        rows = range(len(texts) > 1 and rng.random() < 0.5, len(texts))
        trees = {n: random_tree(rng, rng.randint(1, most), target.max_depth(n)) for n in rows}
        # Tokens that a pass doesn't call revocable are there to stay.
        for row in trees:
            certain[row] = (
                rng.randint(certain[row], len(texts[row])) if len(texts) == 1 else lengths[row]
            )
            trees[row] = trees[row]._replace(revocable=len(texts[row]) - certain[row])
        outputs = target.forward(trees, {})
        assert outputs.keys() == trees.keys()
        for row, tree in trees.items():
            for node in range(len(tree.tokens)):
                check(
                    outputs[row], node, texts[row] + [tree.tokens[i] for i in path_to(tree, node)]
                )
        paths = {n: path_to(t, rng.randint(-1, len(t.tokens) - 1)) for n, t in trees.items()}
        stale = {
            row: rng.randint(0, len(text) - certain[row])
            for row, text in enumerate(texts)
            if not paths.get(row)
        }
        target.commit(paths, stale)
        for row, text in enumerate(texts):
            text[len(text) - stale.get(row, 0) :] = [
                trees[row].tokens[i] for i in paths.get(row, [])
            ]

    # Rows of a finished batch have gained alike, so even them out before the cache is read.
    gained = [len(text) - n for text, n in zip(texts, lengths, strict=True)]
    target.commit({}, {row: count - min(gained) for row, count in enumerate(gained)})
    ours = DynamicCache(config=base.config if is_recurrent else None)
    target.append_to(ours, max(lengths) + min(gained))
    for row, (text, n) in enumerate(zip(texts, lengths, strict=True)):
        plain, count = DynamicCache(config=base.config if is_recurrent else None), n + min(gained)
        reference.model(
            torch.tensor([text[:count]], device=device), None, None, plain, use_cache=True
        )
        for mine, theirs in zip(ours.layers, plain.layers, strict=True):
            if hasattr(theirs, "keys"):
                pairs = (
                    (mine.keys[row, :, -count:], theirs.keys),
                    (mine.values[row, :, -count:], theirs.values),
                )
            else:
                pairs = (
                    (mine.conv_states[0][row], theirs.conv_states[0]),
                    (mine.recurrent_states[0][row], theirs.recurrent_states[0]),
                )
            for actual, expected in pairs:
                assert_close(actual, expected[0], atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("family", bases.FUSED_FAMILIES)
@pytest.mark.parametrize(
    ("way", "seed"), [*product(["cpu"], range(4)), *product(["torch", "graphs", "general"], [1, 4])]
)
def test_each_node_has_its_own_paths_logits(family, seed, way):
    if way == "general" and family in bases.RECURRENT_FAMILIES:
        pytest.skip("transformers' recurrent layers take only chains")
    name = "general" if way == "general" else "fused"
    targets = Targets(
        "torch" if way == "torch" else None, tiny.replaying_capture if way == "graphs" else None
    )
    follow_random_trees(bases.on_target(name, bases.random_base(family, seed)), targets, name, seed)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["llama", "mistral", "qwen2", "qwen3", "ernie4_5", "granitemoe", "qwen3_next"]
)
def test_the_same_on_the_triton_kernels(family, triton_device):
    """These have every operation among them. The interpreter is slow, so the last two are small."""
    small = {"hidden_size": 24, "intermediate_size": 12, "num_hidden_layers": 1}
    hybrid = small | bases.QWEN_HYBRID | {"num_hidden_layers": 2, "num_experts": 4}
    sizes = {"granitemoe": small, "qwen3_next": hybrid}.get(family, {})
    targets = Targets("triton", tiny.replaying_capture if triton_device == "cpu" else None)
    base = bases.random_base(family, 1, **sizes).to(triton_device)
    follow_random_trees(
        base, targets, "fused", 1, rounds=2 if triton_device == "cpu" else 8, most=4
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_general_base_with_layers_of_two_kinds(seed):
    base, _ = tiny.guessable_model("gemma3_text", **WINDOWS)
    follow_random_trees(base, Targets(), "general", seed)


def test_a_base_that_ignores_a_tree_mask_verifies_chains():
    base, head = tiny.guessable_model()

    def drop_mask(_, arguments, options):
        mask = options.get("attention_mask")
        return arguments, options | {
            "attention_mask": None if mask is None or mask.ndim > 2 else mask
        }

    base.register_forward_pre_hook(drop_mask, with_kwargs=True)
    ids = tiny.random_ids(1, 9)
    assert not bases.opened(Targets(), base, bases.prompt_batch(ids)).takes_trees
    out = bases.generate(None, base, head, ids, 6, max_new_tokens=40)
    assert torch.equal(out.sequences, base.generate(ids, max_new_tokens=40))
    assert out.stats.tokens_per_pass > 1.3
