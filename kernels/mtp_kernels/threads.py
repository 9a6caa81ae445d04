"""Keeping torch's default number of threads within what Linux lets this process use.

torch counts the machine's cores, whatever a container's quota. It is torch's own number that must
fall: OpenMP wakes all of its threads for any work, and those without any spin the quota away.
"""

import math
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

# Each gives a number of threads, or binds each thread to a core, which then is all of its mask.
_CHOICES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS"),
    *("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"),
)


@cache
def limit_default_threads(root: Path = Path("/")) -> None:
    """Acts only once, and leaves alone a number that isn't torch's default."""
    if sys.platform != "linux" or any(os.environ.get(name) for name in _CHOICES):
        return
    threads, mask = torch.get_num_threads(), os.sched_getaffinity(0)
    allowed = min([len(mask), *_quotas(root)])
    if threads > allowed and threads in _defaults(root, mask):
        torch.set_num_threads(allowed)


def _defaults(root: Path, mask: set[int]) -> set[int]:
    """torch doesn't tell whether its number was set. Only with MKL does it heed the mask."""
    cores = _count_cores(root, range(os.cpu_count() or 1))
    if torch.backends.mkl.is_available():
        return {min(cores, len(mask)), _count_cores(root, mask)}
    return {cores}


def _count_cores(root: Path, processors: Iterable[int]) -> int:
    folder = root / "sys/devices/system/cpu"
    files = (folder / f"cpu{number}/topology/thread_siblings_list" for number in processors)
    return len({file.read_text() if file.exists() else file for file in files})


def _quotas(root: Path) -> Iterator[int]:
    """Yield the quotas, in cores rounded up, of this process's cgroup and those above it."""
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = Path(name.lstrip("/"))
        # A container may be told the host's name for its group, and find that group at the top.
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            with suppress(OSError):
                quota, period = " ".join((folder / file).read_text() for file in files).split()
                if quota not in ("max", "-1"):
                    yield math.ceil(int(quota) / int(period))
