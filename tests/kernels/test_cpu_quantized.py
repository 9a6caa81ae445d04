"""The CPU's integer products, against the same rounding done in fp64."""

import random

import pytest
import torch
from torch.testing import assert_close

from kernel_checks.accuracy import check
from kernel_checks.examples import STAGES, Shape, make_example
from kernel_checks.random_weights import EVERY_FORMAT, exact_values, packed, random_codes
from mtp_kernels import norm_linear, norm_swiglu
from mtp_kernels.compact import HalfTensor
from mtp_kernels.formats import FORMATS, PANEL

pytest.importorskip("numba")


from mtp_kernels.cpu_ops.recorder import Recorder


def product(x, weight):
    return norm_linear(x, None, weight, 0.0, backend="cpu")[1]


def on_the_grid(rows, inputs, format, seed):
    """Return inputs that int8 holds exactly, under another scale in each unit."""
    generator, unit = torch.Generator().manual_seed(seed), 256 if format.group else 32
    steps = torch.randint(-127, 128, (rows, inputs // unit, unit), generator=generator)
    steps[..., seed % unit] = -127
    scales = 2.0 ** torch.randint(-8, -2, (rows, inputs // unit, 1), generator=generator)
    return (steps * scales).flatten(1)


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_the_product_is_that_of_the_rounded_inputs(name):
    format = EVERY_FORMAT[name]
    codes = random_codes(format, 37, 512)
    for rows in [*range(1, 8), 230]:
        x = on_the_grid(rows, 512, format, rows)
        # Less than half a step is rounded away, wherever it leaves the greatest as it is.
        noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) * 0.9 - 0.45
        given = x + 2.0**-8 * noise * (x.abs() < 126 * 2.0**-8)
        expected = x.double() @ exact_values(codes, format).T
        error = product(given, packed(codes, format)).double() - expected
        assert error.norm() < 2e-6 * expected.norm()


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_no_sum_overflows_at_the_ends_of_every_range(name):
    format = EVERY_FORMAT[name]
    codes = random_codes(format, PANEL, 256)
    codes.values[::2], codes.values[1::2] = 0, (1 << format.bits) - 1
    if format.group:
        codes.groups[:8], codes.groups[8:] = 0, (1 << format.group_bits) - 1
    x = torch.tensor([[1.0], [-1.0]]).expand(2, 256)
    expected = x.double() @ exact_values(codes, format).T
    assert_close(product(x, packed(codes, format)).double(), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K"])
def test_zeros_stay_zeros_and_an_overflow_spoils_only_its_row(name):
    weight = packed(random_codes(FORMATS[name], 20, 256), FORMATS[name])
    x = torch.zeros(3, 256)
    x[1, 70], x[2, 3] = torch.nan, torch.inf
    out = product(x, weight)
    assert not out[0].any()
    assert not out[1:].isfinite().any()


@pytest.mark.parametrize("threads", [1, 3], indirect=True)
@pytest.mark.parametrize("stage", [stage for stage in STAGES if stage != "attention"])
def test_every_operation_on_a_mix_of_formats(stage, threads):
    rng = random.Random(stage)
    for seed in range(4):
        formats = [FORMATS[rng.choice(["Q4_K", "Q6_K", "Q8_0"])], None, FORMATS["Q5_0"]]
        shape = Shape(256, 32, 2, rng.choice([8, 24, 64]), 256, 77, head_norms=seed % 2 == 0)
        settings = {"dtype": torch.float32, "options": True, "capacity": 40, "seed": seed}
        rows = rng.randint(1, 2), rng.choice([1, 4, 19])
        check(make_example(stage, shape, *rows, format=formats, **settings), "cpu")


@pytest.mark.parametrize("width", [32, 21])
def test_stacked_matrices_are_parted_without_rounding(width):
    format, x = FORMATS["Q5_1"], torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    weight = packed(random_codes(format, 2 * width, 64), format)
    gate, up = map(weight.select_rows, torch.arange(2 * width).chunk(2))
    apart = norm_swiglu(x, x[0], gate, 1e-5, up_weight=up)
    assert torch.equal(norm_swiglu(x, x[0], weight, 1e-5), apart)


@pytest.mark.parametrize("name", [*EVERY_FORMAT, "half"])
def test_a_lookup_gives_a_rows_exact_values(name):
    format = EVERY_FORMAT.get(name, FORMATS["Q8_0"])
    table = packed(random_codes(format, 37, 512), format)
    table = HalfTensor(table.dequantize().half()) if name == "half" else table
    ids, ops = torch.tensor([36, 0, 17, 37, -1]), Recorder(5)
    rows = ops.embed(ids, table, 2.0)
    ops.run()
    assert torch.equal(rows[:3], 2 * table[ids[:3]])
    assert rows[3:].isnan().all()
