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
    Record,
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
# step, and one more for the jobs done. The rest is a `Waiting`.
RUN = fields(
    "steps count threads counters line scratch scratch_stride spins yields give_way sleep nap"
)
_run_at = reader(RUN)
_MAX_CLAIM = 64
_PAUSES_BETWEEN_LOOKS = 32  # about a microsecond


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
def _is_needed(run: Record, thread: int) -> bool:
    """Tell whether any step may have more jobs than there are threads before this one."""
    steps = integers(run.steps)
    for index in range(run.count):
        # An expert's rows are not counted until the run gets there.
        is_unknown = header_at(steps[index]).tokens != header_at(steps[0]).tokens
        if is_unknown or _count_jobs(steps[index], run.threads) > thread:
            return True
    return False


@kernel
def _wait(run: Record, finished: int, jobs: int) -> None:
    """Spin, then offer the core to another thread, and then sleep."""
    waits = 0
    while atomic_load(finished) < jobs:
        waits += 1
        if waits < run.spins:
            pause()
        elif waits < run.spins + run.yields:
            call_address(run.give_way, 0)
        else:
            call_address(run.sleep, run.nap)


@kernel
def _do_step(run: Record, thread: int, first_pack: int, index: int) -> None:
    """The steps from `first_pack` to this one pack a lone tile, which only a job here needs."""
    steps, threads = integers(run.steps), run.threads
    step, scratch = steps[index], run.scratch + thread * run.scratch_stride
    jobs, finished = _count_jobs(step, threads), run.counters + threads * run.line + 8 * index
    owners = min(jobs, threads)
    for turn in range(owners):
        owner, done = (thread + turn) % owners, 0
        taken = run.counters + owner * run.line + 8 * index
        first, stop = jobs * owner // owners, jobs * (owner + 1) // owners
        if turn == 0 and owner != thread and _ends_soon(finished, jobs):
            return
        start = first + atomic_load(taken)
        while start < stop:
            # An atomic operation stalls the stream of weights, so early claims are large.
            claimed = min((stop - start) // 3 + 1, _MAX_CLAIM)
            start = first + atomic_add(taken, claimed)
            for job in range(start, min(start + claimed, stop)):
                while first_pack < index:
                    pack_job(steps[first_pack], 0, scratch)
                    first_pack += 1
                _do_job(step, job, jobs, threads, scratch)
                done += 1
            start += claimed
        if done and atomic_add(finished, done) + done == jobs:
            return
        if turn and not done and _ends_soon(finished, jobs):
            return
    _wait(run, finished, jobs)


@kernel
def _ends_soon(finished: int, jobs: int) -> bool:
    """Wait a moment before a look for work, or every thread would read every other's counter."""
    for _ in range(_PAUSES_BETWEEN_LOOKS):
        if atomic_load(finished) == jobs:
            return True
        pause()
    return False


@kernel
def work(thread: int, _: int, address: int) -> None:
    run, first_pack = _run_at(address), 0
    if not _is_needed(run, thread):
        return
    for index in range(run.count):
        header = header_at(integers(run.steps)[index])
        if header.kernel != PACK or not is_lone_tile(tokens_at(header.tokens)):
            _do_step(run, thread, first_pack, index)
            first_pack = index + 1
