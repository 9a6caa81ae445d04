"""Compile the launches of the operations for GPUs that are not here, and report on the code."""

import argparse
import itertools
import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from subprocess import PIPE

import torch

from kernel_checks.compile_without_gpu import SHARED_LIMITS, TARGETS, Report, compile_without_gpu
from kernel_checks.examples import (
    BASE_SHAPES,
    GATED_SHAPES,
    HYBRID_SHAPES,
    SHAPES,
    STAGES,
    Shape,
    make_example,
)
from kernel_checks.layers import LAYER_STAGES, make_call
from kernel_checks.random_weights import EVERY_FORMAT
from mtp_kernels.formats import Format


@dataclass(frozen=True)
class Case:
    """One call to compile. The fields are those of `make_example` and `Example.launch`."""

    target: str
    stage: str
    shape: Shape
    rows: int
    dtype: torch.dtype = torch.bfloat16
    int8: bool = False
    options: bool = False
    tree: bool = False
    tiles: object = None
    format: Format | tuple[Format | None, ...] | None = None


def compile_case(case: Case) -> list[Report]:
    """Compile each launch of a case, in this process, which must not be interpreting."""
    example = (make_call if case.stage in LAYER_STAGES else make_example)(
        case.stage,
        case.shape,
        tokens=case.rows,
        dtype=case.dtype,
        device="meta",
        int8=case.int8,
        format=case.format,
        options=case.options,
        tree=case.tree,
    )
    with compile_without_gpu(case.target) as reports:
        example.launch(case.tiles) if case.tiles else example.launch()
    return reports


@contextmanager
def compiler() -> Iterator[Callable[[Sequence[Case]], list[list[Report]]]]:
    """Yield a function that compiles in another process, so that this one may interpret."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", f"import {__name__} as module; module.serve()"]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, env=environment) as process:

        def compile_cases(cases: Sequence[Case]) -> list[list[Report]]:
            assert process.stdin is not None
            assert process.stdout is not None
            pickle.dump(list(cases), process.stdin)
            process.stdin.flush()
            reports: list[list[Report]] | str = pickle.load(process.stdout)
            if isinstance(reports, str):
                raise RuntimeError(f"compiling failed:\n{reports}")
            return reports

        yield compile_cases


def serve() -> None:
    """Be the other end of `compiler`."""
    with os.fdopen(os.dup(1), "wb") as results:
        os.dup2(2, 1)  # whatever the compilers print must stay out of the results
        while sys.stdin.buffer.peek():  # type: ignore[union-attr]
            cases = pickle.load(sys.stdin.buffer)
            try:
                pickle.dump([compile_case(case) for case in cases], results)
            except Exception:  # One kernel's failure must not take later cases with it.
                pickle.dump(traceback.format_exc(), results)
            results.flush()


def faults(target: str, report: Report) -> list[str]:
    """List what is wrong with a launch whose sizes are multiples of 16."""
    checks = {
        "spills": report.spill_bytes > 0,
        "too much shared memory": report.shared_bytes > SHARED_LIMITS[target],
        "narrow loads": report.stream_load_bits not in (None, 128),
    }
    return [fault for fault, found in checks.items() if found]


def main() -> int:
    shapes = SHAPES | BASE_SHAPES | GATED_SHAPES | HYBRID_SHAPES
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=["sm90"])
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=["ernie-21b"])
    parser.add_argument(
        "--stages", nargs="+", choices=[*STAGES, *LAYER_STAGES], default=list(STAGES)
    )
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 16])
    dtypes = ("bfloat16", "float16", "float32")
    parser.add_argument("--dtypes", nargs="+", choices=dtypes, default=["bfloat16"])
    parser.add_argument("--int8", action="store_true", help="use int8 weights")
    parser.add_argument("--format", choices=EVERY_FORMAT, help="use quantised weights")
    parser.add_argument("--options", action="store_true", help="add biases, a logit cap and so on")
    parser.add_argument("--tree", action="store_true", help="make the rows a draft tree")
    args = parser.parse_args()

    line = "{:7}{:13}{:9}{:>5}  {:10}{:23}{:>9}{:>7}{:>8}{:>10}  {:12}{}".format
    header = "target,shape,dtype,rows,stage,kernel,registers,spills,shared,load bits,tensor core,"
    print(line(*header.split(",")))
    failed = False
    for key in itertools.product(args.targets, args.shapes, args.dtypes, args.rows, args.stages):
        target, shape, dtype, rows, stage = key
        settings = (getattr(torch, dtype), args.int8, args.options, args.tree)
        case = Case(target, stage, shapes[shape], rows, *settings)
        for report in compile_case(replace(case, format=EVERY_FORMAT.get(args.format))):
            found = faults(target, report)
            failed = failed or bool(found)
            usage = (report.registers, report.spill_bytes, report.shared_bytes)
            code = (report.stream_load_bits or "-", report.tensor_core or "-")
            print(line(*key, report.kernel, *usage, *code, ", ".join(found).upper()), flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
