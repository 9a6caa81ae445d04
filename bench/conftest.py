"""Options, cases and timing for the microbenchmarks. `pytest bench --help` lists the options.

Each case is checked against a reference and then timed with cold caches, on a GPU as a CUDA graph.
A row is one text with a context of 512, or less above 64 rows. Without a GPU the report adds the
Triton kernels' launches, registers and spills for sm90, and, for hidden sizes up to 1,024, their
bytes over the minimum. "All bytes" counts each program's reads of the activations, which a real
cache would absorb.
"""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # For counting bytes. Must precede Triton's import.

from bench import hardware  # noqa: E402
from bench.cases import Case, shape_for  # noqa: E402
from bench.results import Results  # noqa: E402
from bench.timing import Clock  # noqa: E402
from kernel_checks.examples import DRAFT_STAGES, SHAPES, STAGES  # noqa: E402
from mtp_kernels.formats import FORMATS  # noqa: E402

DTYPES = ("float32", "float16", "bfloat16")
QUANTIZED = ("int8", *FORMATS)
METHODS = ("ours", "eager", "compile", "fused-norm")
ROWS = (1, 4, 16, 64, 512, *([8192] if DEVICE == "cuda" else []))
SECONDS_PER_CASE = 0.05 if DEVICE == "cuda" else 0.5
WARM_UP_SECONDS = 0.05 if DEVICE == "cuda" else 3.0


@dataclass
class Run:
    clock: Clock
    results: Results
    deadline: float | None = None  # set at the first case, so that imports don't count
    kept: dict = field(default_factory=dict)


RUN = pytest.StashKey[Run]()


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def pytest_addoption(parser):
    add = parser.getgroup("fused-mtp").addoption
    add("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES), help="default: all that fit")
    add("--hidden", type=positive, help="a hidden size, in place of --shapes")
    add("--rows", nargs="+", type=positive, default=ROWS, help=f"default: {ROWS}")
    add("--dtype", choices=DTYPES, help="default: fp32 CPU, bf16 GPU")
    add("--weights", choices=[*DTYPES, *QUANTIZED], help="our weights' type; default: --dtype")
    add("--operations", nargs="+", choices=[*STAGES, "step"], default=[*DRAFT_STAGES, "step"])
    add(
        "--methods",
        nargs="+",
        choices=METHODS,
        default=METHODS,
        help="eager is plain torch, or for the step transformers' modules with the whole lm_head, "
        "and compile is torch.compile of that. fused-norm is torch's rms_norm and BLAS, or for the "
        "projection on a GPU, one kernel for both norms (vLLM's if it is installed) and cuBLAS",
    )
    add("--sweep", action="store_true", help="time each tile setting halved and doubled")
    add("--budget", type=float, default=float("inf"), help="skip what is left after these seconds")
    add("--out", type=Path, default=Path("results"), help="the folder for the results")


def pytest_configure(config):
    dtype = config.option.dtype or ("bfloat16" if DEVICE == "cuda" else "float32")
    weights = config.option.weights or dtype
    can_mix = (DEVICE, dtype) == ("cpu", "float32") and not config.option.sweep
    if weights not in (dtype, *QUANTIZED) and not can_mix:
        raise pytest.UsageError(
            "--weights must be --dtype or int8, or one of GGUF's quantised types: "
            "only the CPU kernels, in float32, read other types"
        )
    config.stash[RUN] = Run(Clock(DEVICE), Results(hardware.describe(DEVICE), dtype, weights))


def pytest_generate_tests(metafunc):
    option, run = metafunc.config.option, metafunc.config.stash[RUN]
    shapes = {name: SHAPES[name] for name in option.shapes}
    if option.hidden:
        shapes = {f"hidden-{option.hidden}": shape_for(option.hidden)}
    weights = FORMATS.get(run.results.weights) or getattr(torch, run.results.weights)
    kind = getattr(torch, run.results.dtype), DEVICE, weights
    lean = ["ours-lean"] if "ours" in option.methods else []
    axes = {
        "case": [Case(*shape, n, *kind) for shape in shapes.items() for n in option.rows],
        "stage": [name for name in option.operations if name != "step"],
        "method": option.methods,
        "step_method": [*lean, *option.methods],
    }
    for name, values in axes.items():
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, values, ids=str)


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        is_step = item.path.stem == "test_step"
        is_sweep = item.path.stem == "test_tiles"
        return is_sweep == config.option.sweep and (
            not is_step or "step" in config.option.operations
        )

    def urgency(item):
        """A budget may cut the last: what isn't timed, and before that the most rows."""
        return item.path.stem == "test_code", item.callspec.params["case"].rows

    items[:] = sorted(filter(is_wanted, items), key=urgency)
    for item in items:
        item.add_marker(pytest.mark.benchmark(timer=config.stash[RUN].clock))


@pytest.fixture(autouse=True)
def _within_limits(request, case):
    run = request.config.stash[RUN]
    if run.deadline is None:
        run.deadline = time.monotonic() + request.config.option.budget
    if time.monotonic() >= run.deadline:
        run.results.past_budget.append(request.node.name)
        pytest.skip("past the time budget")
    if case.peak_bytes > 0.8 * run.clock.memory():
        pytest.skip("too large for this device's memory")
    if "stage" in request.fixturenames and not case.takes(request.getfixturevalue("stage")):
        pytest.skip(f"{case.format} needs rows of a multiple of {case.format.block} weights")
    torch.manual_seed(0)
    with torch.inference_mode():
        yield


@pytest.fixture
def results(request):
    return request.config.stash[RUN].results


@pytest.fixture
def stages(request):
    return [name for name in request.config.option.operations if name != "step"]


@pytest.fixture
def gpu_dtype(request):
    return getattr(torch, request.config.option.dtype or "bfloat16")


@pytest.fixture
def latest(request):
    """Keep the last inputs that were built, so that every method gets the same ones."""
    kept = request.config.stash[RUN].kept

    def get(key, build):
        if key not in kept:
            kept.clear()
            kept[key] = build()
        return kept[key]

    return get


@pytest.fixture
def measure(request, results):
    clock = request.config.stash[RUN].clock

    def timed(function, case, operation, method, least_bytes):
        benchmark = request.getfixturevalue("benchmark")
        if results.bandwidth is None:
            results.bandwidth, results.floor_seconds = clock.bandwidth(), clock.floor()
        prepared = clock.prepare(function)
        start, warm_ups = time.monotonic(), 0
        while warm_ups < 4 and time.monotonic() - start < WARM_UP_SECONDS:
            seconds, warm_ups = clock.measure(prepared), warm_ups + 1
        rounds = min(max(int(SECONDS_PER_CASE / seconds), 3), 40)
        benchmark.group = f"{case} {operation}"
        benchmark.pedantic(clock.measure, (prepared,), rounds=rounds)
        row = {"shape": case.name, "rows": case.rows, "operation": operation, "method": method}
        results.timings.append(row | {"seconds": benchmark.stats["median"], "bytes": least_bytes})

    return timed


def _budget_went_unused(config):
    is_limited = config.option.budget < float("inf") and not config.option.collectonly
    return is_limited and not config.stash[RUN].results.timings


def pytest_sessionfinish(session):
    if session.exitstatus == pytest.ExitCode.OK and _budget_went_unused(session.config):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    results = config.stash[RUN].results
    results.compare()
    results.save(config.option.out)
    terminalreporter.write(f"\n{results.text()}Saved in {config.option.out}\n")
    if _budget_went_unused(config):
        terminalreporter.write_line("FAILED: nothing was timed within --budget.", red=True)
