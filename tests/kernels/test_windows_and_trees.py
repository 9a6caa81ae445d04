"""Which slots a query of `cache_attention` sees."""

import random

import pytest
import torch

from kernel_checks.accuracy import check
from kernel_checks.examples import Shape, make_example
from mtp_kernels import cache_attention

NAN = float("nan")


@pytest.fixture(params=[False, True], ids=["eager", "in_graph"])
def _either_form(request, backend, monkeypatch):
    if request.param:
        if backend != "torch":
            pytest.skip("only the torch path has a second form")
        monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)


@pytest.mark.usefixtures("_either_form")
@pytest.mark.parametrize(
    ("position", "window", "verified", "mask", "expected"),
    [
        (3, 2, None, None, [2, 3]),
        (3, 1, None, None, [3]),
        (1, 2**62, None, None, [0, 1]),
        (9, 3, None, None, [7]),
        (2**40, 3, None, None, []),
        (4, None, 3, [1, 0, 1], [0, 1, 2, 3, 5]),
        (1, None, 3, [0, 1], [0, 1, 4]),
        (7, None, 2, [0, 0], [0, 1]),
        (7, None, 2, [], [0, 1]),
        (4, 3, 3, [1, 1], [2, 3, 4]),
        (7, 1, 2, [1, 0, 1], [2, 4]),
        (6, 2, 6, [0, 1, 1, 1], [5, 7]),
        (0, None, 0, [0, 0], []),
        (5, None, -1, [1, 1, 0, 1], [0, 2]),
        (1, None, 2**40, [1], [0, 1]),
        (-1, None, 2, [1, 1], []),
    ],
)
def test_seen_slots(position, window, verified, mask, expected, backend, device):
    """Scores are equal and value j is the unit vector j, so the result names the slots."""
    keys, values = torch.zeros(1, 1, 8, 8, device=device), torch.eye(8, device=device)[None, None]
    for cache in (keys, values):
        cache[:, :, max(expected, default=-1) + 1 :] = NAN
    out = cache_attention(
        keys.new_ones(1, 1, 1, 8),
        keys,
        values,
        torch.tensor([[position]], device=device),
        window=window,
        verified=None if mask is None else torch.tensor([verified], device=device),
        mask=None if mask is None else torch.tensor([[mask]], dtype=torch.bool, device=device),
        backend=backend,
    )
    shares = [1 / len(expected) if slot in expected else 0 for slot in range(8)]
    assert out.flatten().tolist() == pytest.approx(shares)


def random_example(seed, device, tree):
    rng = random.Random(seed)
    kv_heads = rng.randint(1, 2)
    window = rng.choice([None] * tree + [rng.randint(1, 4), rng.randint(5, 300)])
    sizes = (1, kv_heads * rng.randint(1, 4), kv_heads, 2 * rng.randint(1, 20), 1, 1)
    return make_example(
        "attention",
        Shape(*sizes, window=window),
        rng.randint(1, 3),
        [1, rng.randint(2, 16), rng.randint(2, 16), rng.randint(17, 80)][seed % 4],
        dtype=rng.choice([torch.float32, torch.float16, torch.bfloat16]),
        device=device,
        tree=tree,
        capacity=rng.randint(1, 400),
        seed=seed,
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_windows(seed, backend, device):
    example = random_example(seed, device, tree=False)
    positions = example.arguments["positions"]
    for sequence in range(1, len(positions)):  # shorter texts, perhaps with padding
        positions[sequence] -= positions[sequence, -1] * sequence // 2
    check(example, backend)


@pytest.mark.parametrize("seed", range(12))
def test_random_trees(seed, backend, device):
    example = random_example(seed, device, tree=True)
    given = example.arguments
    for sequence, verified in enumerate(given["verified"].tolist()):
        for cache in example.streamed():
            cache[sequence, :, verified + given["mask"].shape[2] :] = NAN
    check(example, backend)


@pytest.mark.usefixtures("_either_form")
@pytest.mark.parametrize(("drafts", "window"), [(3, None), (21, 9), (150, 100)])
def test_any_mask_of_any_width(drafts, window, backend, device):
    shape = Shape(1, 4, 2, 8, 1, 1, window=window)
    example = make_example("attention", shape, 3, 5, device=device, capacity=200)
    generator = torch.Generator().manual_seed(drafts)
    changes = {
        "positions": torch.randint(-40, 220, (3, 5), generator=generator),
        "verified": torch.tensor([0, 45, 198]),
        "mask": (torch.rand(drafts, 5, 3, generator=generator) < 0.3).permute(2, 1, 0),
    }
    check(example.with_arguments(**{n: t.to(device) for n, t in changes.items()}), backend)


@pytest.mark.parametrize("stage", ["qkv", "attention"])
@pytest.mark.parametrize(("batch", "tokens"), [(0, 3), (2, 0)])
def test_no_trees(stage, batch, tokens, backend, device):
    shape = Shape(8, 2, 1, 4, 1, 1, separate=True, head_norms=True, window=2)
    check(make_example(stage, shape, batch, tokens, device=device, tree=True), backend)
