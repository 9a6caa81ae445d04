"""The operations inside torch.compile and CUDA graphs."""

from importlib import import_module

import pytest
import torch

from kernel_checks.accuracy import assert_accurate
from kernel_checks.examples import STAGES, Shape, make_example

SHAPE = Shape(hidden=32, heads=2, kv_heads=1, head_dim=16, intermediate=24, vocabulary=40)


@pytest.mark.parametrize("stage", [stage for stage in STAGES if stage != "down"])
@pytest.mark.parametrize("options", [False, True])
def test_opcheck(stage, options, triton_device):
    settings = {"device": triton_device, "int8": options, "options": options, "capacity": 8}
    example = make_example(stage, SHAPE, 2, 2, dtype=torch.float32, **settings)
    operation = import_module(f"mtp_kernels.triton_ops.{STAGES[stage][1]}").operation
    torch.library.opcheck(operation, tuple(example.backend_arguments().values()))


def test_every_operation_compiles_into_one_graph(backend, device):
    settings = {"dtype": torch.float32, "device": device, "options": True, "capacity": 8}
    examples = [make_example(stage, SHAPE, 2, 2, **settings) for stage in STAGES]

    # On a CPU, Inductor would spend a minute in the C++ compiler.
    @torch.compile(fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
    def step():
        return [example.run(backend) for example in examples]

    for example, result in zip(examples, step(), strict=True):
        assert_accurate(example, result)


@pytest.mark.gpu
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("rows", [1, 4, 40])
def test_a_cuda_graph_replays_on_new_inputs_and_positions(stage, rows, backend):
    example = make_example(stage, SHAPE, 1, rows, device="cuda", options=True)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        example.run(backend)  # compiling cannot be captured
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = example.run(backend)

    fresh = make_example(stage, SHAPE, 1, rows, device="cuda", options=True, seed=1)
    if stage in ("qkv", "attention"):
        fresh.arguments["positions"] -= 700
    for name, value in fresh.arguments.items():
        if torch.is_tensor(value):
            example.arguments[name].copy_(value)
    graph.replay()
    assert_accurate(example, result)
