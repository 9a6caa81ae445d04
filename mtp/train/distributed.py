"""The processes that `accelerate launch` or `torchrun` started. There may be only one."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Value = TypeVar("Value")

# One process may finish its share of a large corpus long before another.
_PATIENCE = timedelta(hours=6)


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    on_this_machine: int = 1

    @property
    def is_main(self) -> bool:
        """Whether this process writes the files that all of them could."""
        return self.rank == 0

    def all_gather(self, value: Value) -> list[Value]:
        """Wait for the others, and return each one's value."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def all_reduce(self, tensor: Tensor) -> None:
        if self.size > 1:
            dist.all_reduce(tensor)

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors:
                dist.broadcast(tensor.detach(), 0)


def own_device(asked: str | None, device_map: str | None = None) -> str | None:
    """Return the device of this process: among several, each has its own GPU."""
    if _size() == 1:
        return asked
    if device_map:
        raise ValueError(
            "--device-map spreads one model over the devices, so start a single process with it"
        )
    if asked is None and os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true":
        return "cpu"
    if asked not in (None, "cpu", "cuda"):
        raise ValueError(
            f"several processes can't share --device {asked}; give cpu or cuda, and choose GPUs "
            "with accelerate's --gpu_ids"
        )
    on_gpu = asked == "cuda" or (asked is None and torch.cuda.is_available())
    return f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if on_gpu else "cpu"


@contextmanager
def joined(device: torch.device) -> Iterator[World]:
    if _size() == 1:
        yield World()
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    yield World(dist.get_rank(), _size(), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    dist.destroy_process_group()  # Not after a failure, when it could wait for the others.


def _size() -> int:
    # A cluster may set WORLD_SIZE for a job whose processes don't work together.
    return int(os.environ.get("WORLD_SIZE", 1)) if "MASTER_ADDR" in os.environ else 1
