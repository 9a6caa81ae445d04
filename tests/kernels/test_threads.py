"""The default number of threads, and crowded cores, on made-up machines."""

import os
import queue
import sys
import threading

import pytest
import torch

from mtp_kernels.cpu_ops import crowding
from mtp_kernels.threads import limit_default_threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

V2 = {"proc/self/cgroup": "0::/pod/job\n", "sys/fs/cgroup/pod/job/cpu.max": "max 100000\n"}
QUOTA = V2 | {"sys/fs/cgroup/pod/cpu.max": "250000 100000\n"}
V1 = {
    "proc/self/cgroup": "4:cpuset:/\n3:cpu,cpuacct:/docker/only-on-the-host\n0::/\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "50000\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1\n",
}


@pytest.fixture
def limited(tmp_path, monkeypatch, threads):
    """Give torch's number after the limit, on 8 cores of two processors each."""

    def run(files, before=8, mask=range(16), has_mkl=True, **environment):
        for n in range(16):
            name = f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list"
            files = files | {name: f"{n % 8},{n % 8 + 8}\n"}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        torch.set_num_threads(before)
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", environment)
            patch.setattr(os, "cpu_count", lambda: 16)
            patch.setattr(os, "sched_getaffinity", lambda _: set(mask))
            patch.setattr(torch.backends.mkl, "is_available", lambda: has_mkl)
            limit_default_threads(tmp_path)
        return torch.get_num_threads()

    return run


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        (V2, 8),
        (QUOTA, 3),
        (QUOTA | {"sys/fs/cgroup/pod/job/cpu.max": "10000 100000\n"}, 1),
        (V2 | {"sys/fs/cgroup/cpu.max": "1200000 100000\n"}, 8),
        (V1, 8),
        (V1 | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000\n"}, 2),
    ],
)
def test_the_least_quota_bounds_the_default(limited, files, expected):
    assert limited(files) == expected


@pytest.mark.parametrize(
    ("files", "settings", "expected"),
    [
        (V2, {"mask": [0, 1], "has_mkl": False}, 2),
        (QUOTA, {"mask": range(5), "before": 5}, 3),
        (V2, {"mask": [0, 1]}, 8),  # With MKL the default would have been 2.
        (QUOTA, {"before": 6}, 6),
        (QUOTA, {"before": 16}, 16),
        (QUOTA, {"OMP_NUM_THREADS": "8"}, 8),
        (V2, {"mask": [0], "has_mkl": False, "OMP_PROC_BIND": "true"}, 8),
    ],
)
def test_the_mask_bounds_it_too_and_a_chosen_number_stays(limited, files, settings, expected):
    assert limited(files, **settings) == expected


def test_a_number_that_is_set_afterwards_stays(limited):
    assert [limited(QUOTA), limited(QUOTA)] == [3, 8]


def test_spare_teams_last_while_the_caller_waits_for_cores(tmp_path, monkeypatch):
    (file := tmp_path / "schedstat").touch()
    now, keepers, before = [100.0], queue.Queue(), set(threading.enumerate())
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr(crowding, "HOLD_SECONDS", 0.25)
    watch = crowding.Crowding(lambda: keepers.put(threading.current_thread()), file)

    def started_after(waited):
        now[0] += 0.1
        file.write_text(f"7 {waited * 1e9:.0f} 7\n")
        watch.check()
        return set(threading.enumerate()) - before

    assert not started_after(50)
    assert not started_after(50.005)
    started = started_after(50.05)
    assert started == {keepers.get(timeout=30) for _ in range(2)}
    assert all(started_after(waited) == started for waited in (50.1, 50.15, 50.2, 50.2))
    now[0] += 1
    for keeper in started:
        keeper.join(30)
    assert not started_after(50.2)
