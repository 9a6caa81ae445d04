"""Measuring what drafts cost and gain in the user's own engine, at each batch size."""

import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import accumulate, cycle, islice
from multiprocessing import get_context
from typing import Any

from mtp.data.chat import encode_prompt
from mtp.evaluate.prompts import Prompt
from mtp.vllm_plugin.schedule import with_schedule
from mtp.vllm_plugin.versions import sampling_fault

DEEPEST = 5
_ROUNDS, _TIMED_STEPS = 2, 3
_FEWEST_REQUESTS = 4  # at each size, in several batches if need be


@dataclass(frozen=True)
class Measurements:
    seconds: dict[int, list[float]]  # of a step, by batch size and then by the number of drafts
    tokens_per_pass: list[float]  # by the number of drafts
    noise: float  # how far a step's time typically is from the median of its like, as a share


def measure(
    model: str,
    config: Mapping[str, Any],
    prompts: Sequence[Prompt],
    engine_args: Mapping[str, Any],
    temperature: float = 0.0,
) -> Measurements:
    """Start one engine with this `speculative_config`, in a process of its own."""
    if find_spec("vllm") is None:
        raise ValueError('tuning starts a vLLM engine; install one with `pip install ".[vllm]"`')
    for name in ("data_parallel_size", "pipeline_parallel_size"):
        if engine_args.get(name, 1) != 1:
            raise ValueError(f"tuning times one batch at a time; leave {name} out of --engine-args")
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_measure, model, config, prompts, engine_args, temperature).result()


def _measure(
    model: str,
    config: Mapping[str, Any],
    prompts: Sequence[Prompt],
    engine_args: Mapping[str, Any],
    temperature: float,
) -> Measurements:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to where the config goes.
    import vllm
    from vllm.platforms import current_platform

    if temperature and (fault := sampling_fault(vllm.__version__, current_platform.is_cpu())):
        raise ValueError(f"{fault}; leave out --temperature")
    llm, largest = _start(model, config, engine_args)
    try:
        return Trial(llm.llm_engine, temperature).run(prompts, largest)
    finally:
        llm.llm_engine.engine_core.shutdown()


def _start(model: str, config: Mapping[str, Any], given: Mapping[str, Any]) -> tuple[Any, int]:
    """Return an engine whose scheduler is in this process, and the largest batch to measure."""
    has_workers = os.environ.get("VLLM_ENABLE_V1_MULTIPROCESSING") != "0"
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM
    from vllm.platforms import current_platform

    is_cpu = current_platform.is_cpu()
    options: dict[str, Any] = {"enable_prefix_caching": False}  # Prompts come again.
    if is_cpu and has_workers:  # As in serving: only such workers get their threads bound.
        options["distributed_executor_backend"] = "mp"
    try:
        largest = int(given.get("max_num_seqs") or (64 if is_cpu else 256))
        # vLLM captures graphs only for the depths in its schedule, so each is named past the end.
        schedule = [[largest + n, largest + n, DEEPEST - n] for n in range(1, DEEPEST + 1)]
        speculation = with_schedule(config, [[1, largest, DEEPEST], *schedule])
        ours = {"max_num_seqs": largest + DEEPEST, "speculative_config": speculation}
        return LLM(model, **(options | dict(given) | ours)), largest
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"vLLM didn't start ({error}); see its log, and --engine-args") from None


class Trial:
    """The depths take turns of a few steps on the same requests, so that drift cancels."""

    def __init__(self, engine: Any, temperature: float) -> None:
        self._engine, self._temperature = engine, temperature
        self._scheduler = engine.engine_core.engine_core.scheduler
        # A step verifies the last one's drafts, and async scheduling works a step ahead.
        self._settling = 2 if engine.vllm_config.scheduler_config.async_scheduling else 1
        turns = _ROUNDS * (self._settling + _TIMED_STEPS)
        self._most_tokens = turns * sum(range(1, DEEPEST + 2)) + 2
        ends = engine.model_config.try_get_generation_config().get("eos_token_id")
        ends = ends if isinstance(ends, list) else [ends]
        self._ends = {engine.get_tokenizer().eos_token_id, *ends}
        self._ended: set[str] = set()
        self._offered, self._accepted = [0] * DEEPEST, [0] * DEEPEST  # by position
        self._requests = 0
        self._deviations: list[float] = []

    def run(self, prompts: Sequence[Prompt], largest: int) -> Measurements:
        limit = self._engine.model_config.max_model_len
        room = limit - self._most_tokens - DEEPEST
        tokenizer = self._engine.get_tokenizer()
        encoded = (
            encode_prompt(tokenizer, p.messages, p.tools, limit=max(room, 0)) for p in prompts
        )
        if not (fitting := [ids for ids in encoded if ids]):
            raise ValueError(
                f"no prompt leaves room for {limit - room} new tokens in max_model_len ({limit}); "
                "raise that, or give shorter prompts"
            )
        if too_long := len(prompts) - len(fitting):
            print(f"Too long for max_model_len: {too_long} of the prompts", file=sys.stderr)
        pool, seconds = cycle(fitting), {}
        for size in sorted({min(2**n, largest) for n in range(largest.bit_length() + 1)}):
            times = self._time_size(pool, size)
            if times is None:
                print(f"{size} at once don't fit in vLLM's cache or batch", file=sys.stderr)
                break
            seconds[size] = times
            milliseconds = " ".join(f"{1000 * t:.1f}" for t in times)
            print(f"{size} at once, 0 to {DEEPEST} drafts: {milliseconds} ms", file=sys.stderr)
        if not seconds:
            raise ValueError("vLLM's cache has no room for one request; give it more memory")
        shares = (a / max(n, 1) for a, n in zip(self._accepted, self._offered, strict=True))
        noise = statistics.median(self._deviations)
        return Measurements(seconds, list(accumulate(shares, initial=1.0)), noise)

    def _time_size(self, pool: Iterator[list[int]], size: int) -> list[float] | None:
        """Return a step's seconds at each depth, or None if the engine can't hold such a batch."""
        times = defaultdict(list)
        for _ in range(-(-_FEWEST_REQUESTS // size)):
            names = self._add(list(islice(pool, size)))
            if not self._fill(size):
                return None
            for depth in [*range(DEEPEST + 1)] * _ROUNDS:
                self._set_depth(depth)
                for step in range(self._settling + _TIMED_STEPS):
                    start = time.perf_counter()
                    outputs = self._step()
                    if len(outputs) < size:
                        return None
                    if step >= self._settling:
                        times[depth].append(time.perf_counter() - start)
                        self._count(outputs, depth)
            self._engine.abort_request(names)
        medians = [statistics.median(times[depth]) for depth in range(DEEPEST + 1)]
        self._deviations += [abs(t / medians[depth] - 1) for depth in times for t in times[depth]]
        return list(accumulate(medians, max))  # A further draft that seems to save time is luck.

    def _add(self, prompts: Sequence[list[int]]) -> list[str]:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        names = [str(self._requests + index) for index in range(len(prompts))]
        self._requests += len(prompts)
        for name, ids in zip(names, prompts, strict=True):
            # The batch must keep its size, so answers run on past their end.
            sampling = SamplingParams(
                temperature=self._temperature,
                max_tokens=self._most_tokens + len(prompts),
                ignore_eos=True,
                output_kind=RequestOutputKind.DELTA,
            )
            self._engine.add_request(name, {"prompt_token_ids": ids}, sampling)
        return names

    def _fill(self, size: int) -> bool:
        """Read the prompts. Fail if one request ends while another still waits for room."""
        self._set_depth(0)
        while len(outputs := self._step()) < size:
            if any(output.finished for output in outputs):
                return False
        return True

    def _step(self) -> list[Any]:
        outputs: list[Any] = self._engine.step()
        self._ended |= {o.request_id for o in outputs if self._ends & {*o.outputs[0].token_ids}}
        return outputs

    def _set_depth(self, depth: int) -> None:
        self._scheduler.dynamic_sd_lookup = [depth] * len(self._scheduler.dynamic_sd_lookup)

    def _count(self, outputs: Sequence[Any], depth: int) -> None:
        for output in outputs:
            if output.request_id not in self._ended:  # Past its end, a text tends to repeat itself.
                for position in range(depth):
                    self._offered[position] += 1
                    self._accepted[position] += len(output.outputs[0].token_ids) > position + 1
