"""What each thread runs: its share of every step's jobs, and then whatever others have left.

A step ends when its jobs are done, not when the threads have met. So the run is right, and never
waits for ever, however few of the threads really start.
"""

from mtp_kernels.cpu_ops.attention import attention_job, count_attention_jobs
from mtp_kernels.cpu_ops.embedding import embedding_job
from mtp_kernels.cpu_ops.extension import count_extension_jobs, extension_job
from mtp_kernels.cpu_ops.inputs import count_tiles, is_lone_tile, norm_job, pack_job
from mtp_kernels.cpu_ops.linear import count_linear_jobs, linear_job
from mtp_kernels.cpu_ops.memory import (
    atomic_add,
    atomic_load,
    call_address,
    fields,
    integers,
    pause,
    reader,
)
from mtp_kernels.cpu_ops.operands import (
    ATTENTION,
    EMBED,
    EXTENSION,
    LINEAR,
    MERGE,
    NORM,
    PACK,
    PICK,
    QKV,
    SWIGLU,
    header_at,
    tokens_at,
)
from mtp_kernels.cpu_ops.processor import kernel
from mtp_kernels.cpu_ops.qkv import count_qkv_jobs, qkv_job
from mtp_kernels.cpu_ops.swiglu import count_swiglu_jobs, swiglu_job
from mtp_kernels.cpu_ops.topk import pick_job

# `counters` has a line of zeros for each thread, to count the jobs taken from its share of each
# step, and one more for the jobs done. `give_way` is the system's function that yields the core.
RUN = fields("steps count threads counters line scratch scratch_stride give_way")
_run_at = reader(RUN)
_MAX_CLAIM = 64
_SPINS = 2000  # some tens of microseconds; after that, the awaited thread may need this core


@kernel
def _count_jobs(step: int, threads: int) -> int:
    name = header_at(step).kernel
    if name == LINEAR:
        return count_linear_jobs(step)
    if name == SWIGLU:
        return count_swiglu_jobs(step)
    if name == QKV:
        return count_qkv_jobs(step)
    if name in (ATTENTION, MERGE):
        return count_attention_jobs(step, threads)
    if name == EXTENSION:
        return count_extension_jobs(step)
    tokens = tokens_at(header_at(step).tokens)
    return count_tiles(tokens) if name == PACK else tokens.count


@kernel
def _do_job(step: int, job: int, jobs: int, threads: int, scratch: int) -> None:
    name = header_at(step).kernel
    if name == LINEAR:
        linear_job(step, job, jobs, scratch)
    elif name == SWIGLU:
        swiglu_job(step, job, jobs, scratch)
    elif name == QKV:
        qkv_job(step, job, jobs, scratch)
    elif name == PACK:
        pack_job(step, job, scratch)
    elif name == EXTENSION:
        extension_job(step, job, scratch)
    elif name == EMBED:
        embedding_job(step, job)
    elif name == NORM:
        norm_job(step, job)
    elif name == PICK:
        pick_job(step, job)
    else:
        attention_job(step, job, threads, scratch)


@kernel
def work(thread: int, _: int, address: int) -> None:
    run = _run_at(address)
    threads, scratch = run.threads, run.scratch + thread * run.scratch_stride
    for index in range(run.count):
        step = integers(run.steps)[index]
        jobs = _count_jobs(step, threads)
        if header_at(step).kernel == PACK and is_lone_tile(tokens_at(header_at(step).tokens)):
            # A thread that comes late may pack stale rows, but then finds no job to use them in.
            _do_job(step, jobs - 1, jobs, threads, scratch)
            continue
        finished = run.counters + threads * run.line + 8 * index
        for turn in range(threads):
            owner, done = (thread + turn) % threads, 0
            taken = run.counters + owner * run.line + 8 * index
            first, stop = jobs * owner // threads, jobs * (owner + 1) // threads
            start = first + atomic_load(taken)
            while start < stop:
                # An atomic operation stalls the stream of weights, so early claims are large.
                claimed = min((stop - start) // 3 + 1, _MAX_CLAIM)
                start = first + atomic_add(taken, claimed)
                for job in range(start, min(start + claimed, stop)):
                    _do_job(step, job, jobs, threads, scratch)
                    done += 1
                start += claimed
            if done and atomic_add(finished, done) + done == jobs:
                break
        spins = 0
        while atomic_load(finished) < jobs:
            spins += 1
            if spins < _SPINS:
                pause()
            else:
                call_address(run.give_way)
