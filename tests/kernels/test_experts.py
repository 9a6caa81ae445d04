"""The CPU's router and experts, against the torch path, which the families' tests anchor."""

import random

import pytest
import torch
from torch.testing import assert_close

from kernel_checks.random_weights import EVERY_FORMAT, random_matrix
from mtp_kernels import experts, quantize_rows
from mtp_kernels.experts import Choice, Experts, Router
from mtp_kernels.settings import Norm
from mtp_kernels.weight import Weight


def random_experts(make, count, hidden, inner, is_joined):
    sizes = [count * inner * 2] if is_joined else [count * inner] * 2
    return Experts.of(count, tuple(make(n, hidden) for n in sizes), make(count * hidden, inner))


def random_choice(rows, count, top_k):
    # Skewed, so that some experts have many blocks of rows and some have none.
    scores = torch.randn(rows, count) + 2 * torch.randn(count)
    return Choice(scores.topk(top_k).indices, torch.rand(rows, top_k))


@pytest.mark.parametrize("seed", range(12))
def test_routing(seed):
    rng, hidden = random.Random(seed), 37
    torch.manual_seed(seed)
    groups, size = rng.choice([(1, 5), (1, 512), (4, 9), (8, 20)])
    router = Router(
        Weight(torch.randn(groups * size, hidden) / 3),
        top_k=rng.randint(1, 5),
        is_sigmoid=seed % 2 == 1,
        correction=rng.choice([None, torch.randn(groups * size) / size]),
        groups=groups,
        top_groups=rng.randint(1, groups),
        least_sum=rng.choice([None, 0.0, 0.7]),
        scale=2.5,
    )
    x, norm = torch.randn(2, 9, hidden), Norm(torch.rand(hidden) + 0.5, 1e-6)
    x[0, 0] = 0  # Every score ties.
    assert_close(*(experts.route(path, x, norm, router) for path in ("cpu", "torch")))


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "int8", *EVERY_FORMAT])
def test_a_row_has_the_references_sum_and_the_same_bits_in_any_company(kind, threads):
    def make(outputs, inputs):
        if kind in EVERY_FORMAT:
            return Weight(
                random_matrix(EVERY_FORMAT[kind], outputs, inputs, x.dtype, "cpu", outputs)
            )
        matrix = torch.randn(outputs, inputs) / inputs**0.5
        return (
            Weight(*quantize_rows(matrix))
            if kind == "int8"
            else Weight(matrix.to(getattr(torch, kind)))
        )

    torch.manual_seed(0)
    hidden, inner = (EVERY_FORMAT[kind].block,) * 2 if kind in EVERY_FORMAT else (45, 23)
    x, stream, norm = *torch.randn(2, 130, hidden), Norm(torch.rand(hidden) + 0.5, 1e-6)
    weights, choice = (
        random_experts(make, 7, hidden, inner, len(kind) % 2),
        random_choice(130, 7, 3),
    )
    torch.set_num_threads(3)
    out = experts.run("cpu", stream, x, norm, weights, choice)
    expected = experts.run("torch", stream, x, norm, weights, choice)
    assert (out - expected).norm() < (0.03 if kind in EVERY_FORMAT else 1e-5) * (
        expected - stream
    ).norm()
    torch.set_num_threads(1)
    for rows in (slice(0, 1), slice(50, 53), slice(100, 130)):
        own = Choice(*(part[rows] for part in choice))
        assert torch.equal(experts.run("cpu", stream[rows], x[rows], norm, weights, own), out[rows])


def test_a_row_of_nan_chooses_real_experts_and_spoils_no_other():
    torch.manual_seed(0)
    weights = random_experts(lambda *shape: Weight(torch.randn(shape)), 8, 16, 16, True)
    router = Router(Weight(torch.randn(8, 16)), 3, groups=2, top_groups=1)
    x = torch.randn(3, 16)
    x[1] = torch.nan
    choice = experts.route("cpu", x, Norm(), router)
    assert all(len(set(row) & set(range(8))) == 3 for row in choice.experts.tolist())
    out = experts.run("cpu", x, x, Norm(), weights, choice)
    assert out.isfinite().all(1).tolist() == [True, False, True]
