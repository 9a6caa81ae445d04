"""The operations inside torch.compile and CUDA graphs."""

from dataclasses import replace
from importlib import import_module

import pytest
import torch

from kernel_checks.accuracy import assert_accurate
from kernel_checks.examples import BASE_STAGES, STAGES, Shape, make_example

SHAPE = Shape(hidden=32, heads=2, kv_heads=1, head_dim=16, intermediate=24, vocabulary=40)
BASE = replace(SHAPE, separate=True, head_norms=True, window=5)


@pytest.mark.parametrize("stage", [stage for stage in STAGES if stage != "down"])
@pytest.mark.parametrize("options", [False, True])
def test_opcheck(stage, options, triton_device):
    settings = {"device": triton_device, "int8": options, "options": options, "capacity": 8}
    shape = BASE if options else SHAPE
    example = make_example(stage, shape, 2, 2, dtype=torch.float32, tree=options, **settings)
    arguments = example.backend_arguments()
    operation = import_module(f"mtp_kernels.triton_ops.{STAGES[stage][1]}").operation
    torch.library.opcheck(operation, (), arguments)


def test_every_operation_compiles_into_one_graph(backend, device):
    backend = "auto" if backend == "cpu" else backend  # which takes torch's path while tracing
    settings = {"dtype": torch.float32, "device": device, "options": True, "capacity": 8}
    examples = [make_example(stage, SHAPE, 2, 2, **settings) for stage in STAGES]
    examples += [make_example(stage, BASE, 2, 2, tree=True, **settings) for stage in BASE_STAGES]

    # On a CPU, Inductor would spend a minute in the C++ compiler.
    @torch.compile(fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
    def step():
        return [example.run(backend) for example in examples]

    for example, result in zip(examples, step(), strict=True):
        assert_accurate(example, result)


@pytest.mark.gpu
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("rows", [1, 4, 40])
@pytest.mark.parametrize("tree", [False, True])
def test_a_cuda_graph_replays_on_new_inputs_and_positions(stage, rows, tree, backend):
    shape, settings = BASE if tree else SHAPE, {"device": "cuda", "options": True, "tree": tree}
    example = make_example(stage, shape, 1, rows, **settings)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        example.run(backend)  # compiling cannot be captured
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = example.run(backend)

    fresh = make_example(stage, shape, 1, rows, seed=1, **settings)
    if stage in ("qkv", "attention"):
        for name in {"positions", "slots", "verified"} & fresh.arguments.keys():
            fresh.arguments[name] -= 700
    for name, value in fresh.arguments.items():
        if torch.is_tensor(value):
            example.arguments[name].copy_(value)
    graph.replay()
    assert_accurate(example, result)
