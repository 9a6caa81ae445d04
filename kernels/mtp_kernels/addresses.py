"""Watching the tensors that a CPU program or a CUDA graph reads by address."""

from collections.abc import Iterable

from torch import Tensor, UntypedStorage

from mtp_kernels.compact import stored


class Addresses:
    """A tensor can be given another storage, and a storage other memory. Neither leaves a trace."""

    def __init__(self, tensors: Iterable[Tensor | None]) -> None:
        self._tensors = [stored(tensor) for tensor in tensors if tensor is not None]
        self._note()

    def have_moved(self) -> bool:
        """Say whether any has since the last look. Raise if one has lost its memory."""
        if self._look() == self._seen:
            return False
        self._note()
        return True

    def _note(self) -> None:
        storages = [tensor.untyped_storage() for tensor in self._tensors]
        for tensor, storage in zip(self._tensors, storages, strict=True):
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps)
            if tensor.numel() and storage.nbytes() <= last * tensor.itemsize:
                raise ValueError(
                    f"a weight of shape {list(tensor.shape)} has had its memory freed; restore it "
                    "before decoding"
                )
        self._storages = storages  # Held, so that no other can come to lie at their addresses.
        self._seen = self._look()

    def _look(self) -> list[int]:
        return [*map(Tensor.data_ptr, self._tensors), *map(UntypedStorage.nbytes, self._storages)]
