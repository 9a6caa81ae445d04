"""Without a GPU: what the Triton kernels launch and move, and what the compiler makes of them."""

from dataclasses import replace

import pytest

from bench.cases import least_bytes
from kernel_checks.accuracy import assert_accurate
from mtp_kernels.compact import stored

pytest.importorskip("triton")
from kernel_checks import compile_report
from kernel_checks.strict_interpreter import strict_interpreter

TARGET = "sm90"
# The interpreter takes minutes over a whole large matrix. Its share is the same in every part.
LARGEST_INTERPRETED_HIDDEN = 1024
LARGEST_INTERPRETED_VOCABULARY = 2048


def count_bytes(case, stage):
    """Return bytes over the minimum: from the weight or cache, and from everything, uncached."""
    vocabulary = min(case.shape.vocabulary, LARGEST_INTERPRETED_VOCABULARY)
    example = replace(case, shape=replace(case.shape, vocabulary=vocabulary)).example(stage)
    with strict_interpreter() as launches:
        result = example.run("triton")
    assert_accurate(example, result)
    tensors = [stored(t) for t in example.streamed()]
    streamed = sum(launch.bytes_read_from(t) for launch in launches for t in tensors)
    moved = sum(launch.bytes_read + launch.bytes_written for launch in launches)
    return {
        "weight_bytes": streamed / sum(t.nbytes for t in tensors),
        "all_bytes": moved / least_bytes(example, result),
    }


def test_code(case, stages, results, gpu_dtype):
    if case.device != "cpu" or case.rows not in (1, 16):
        pytest.skip("reported without a GPU, for one row and for 16")
    case = replace(case, dtype=gpu_dtype, weights=case.format or gpu_dtype)
    stages = list(filter(case.takes, stages))
    cases = [
        compile_report.Case(TARGET, stage, case.shape, case.rows, gpu_dtype, format=case.format)
        for stage in stages
    ]
    with compile_report.compiler() as compile_cases:
        compiled = compile_cases(cases)
    for stage, reports in zip(stages, compiled, strict=True):
        is_small = case.shape.hidden <= LARGEST_INTERPRETED_HIDDEN
        results.code.append(
            {
                "shape": case.name,
                "rows": case.rows,
                "operation": stage,
                "target": TARGET,
                "launches": len(reports),
                "registers": max(report.registers for report in reports),
                "spill_bytes": max(report.spill_bytes for report in reports),
                **(count_bytes(case, stage) if is_small else {}),
            }
        )
