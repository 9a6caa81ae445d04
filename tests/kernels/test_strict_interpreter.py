"""The checks are only as good as the interpreter that makes them."""

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402


@triton.jit
def copy_kernel(source_ptr, target_ptr, loaded, stored):
    i = tl.arange(0, 128)
    tl.store(target_ptr + i, tl.load(source_ptr + i, i < loaded, 0.0), i < stored)


@triton.jit
def order_kernel(count_ptr, order_ptr):
    tl.store(order_ptr + tl.atomic_add(count_ptr, 1), tl.program_id(0))


@pytest.mark.parametrize(("loaded", "stored", "kind"), [(101, 100, "load"), (100, 101, "store")])
def test_one_element_too_many_is_caught(loaded, stored, kind, launches):
    with pytest.raises(triton.runtime.errors.InterpreterError, match=f"{kind} out of bounds"):
        copy_kernel[(1,)](torch.ones(100), torch.empty(100), loaded, stored)


def test_bytes_are_counted_and_bf16_is_rounded_as_on_a_gpu(launches):
    source, target = torch.linspace(-3, 3, 100), torch.empty(100, dtype=torch.bfloat16)
    copy_kernel[(1,)](source, target, 100, 100)
    assert torch.equal(target, source.bfloat16())
    (launch,) = launches
    assert (launch.bytes_read, launch.bytes_written) == (400, 200)
    assert (launch.bytes_read_from(source), launch.bytes_read_from(target)) == (400, 0)


def test_the_grid_is_shuffled(launches):
    order = torch.empty(20, dtype=torch.int32)
    order_kernel[(20,)](torch.zeros(1, dtype=torch.int32), order)
    assert order.tolist() != sorted(order.tolist()) == list(range(20))


@triton.jit
def promise_kernel(source_ptr):
    tl.load(tl.multiple_of(source_ptr + 4 * tl.arange(0, 2), 16))


def test_a_false_promise_of_alignment_is_caught(launches):
    source = torch.ones(8)
    promise_kernel[(1,)](source)
    with pytest.raises(triton.runtime.errors.InterpreterError, match="not multiples of 16"):
        promise_kernel[(1,)](source[1:])
