"""Watching the tensors that a CPU program or a CUDA graph reads by address."""

from collections.abc import Iterable

from torch import Tensor, UntypedStorage

from mtp_kernels.compact import CompactTensor, stored


class Addresses:
    """A tensor can be given another storage, and a storage other memory. Neither leaves a trace."""

    def __init__(self, tensors: Iterable[Tensor | None]) -> None:
        given = [tensor for tensor in tensors if tensor is not None]
        self._tensors = list(map(stored, given))
        # A look costs a cache miss for each thing asked. A compact tensor's contents are its own,
        # so they keep their storage, whose address then tells all.
        self._plain = [tensor for tensor in given if not isinstance(tensor, CompactTensor)]
        self._compact = [stored(t).untyped_storage() for t in given if isinstance(t, CompactTensor)]
        self._note()

    def have_moved(self) -> bool:
        """Say whether any has since the last look. Raise if one has lost its memory."""
        if self._look() == self._seen:
            return False
        self._note()
        return True

    def _note(self) -> None:
        for tensor in self._tensors:
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps)
            if tensor.numel() and tensor.untyped_storage().nbytes() <= last * tensor.itemsize:
                raise ValueError(
                    f"a weight of shape {list(tensor.shape)} has had its memory freed; restore it "
                    "before decoding"
                )
        # Held, so that no other can come to lie at their addresses.
        self._storages = [tensor.untyped_storage() for tensor in self._plain]
        self._seen = self._look()

    def _look(self) -> list[int]:
        return [
            *map(Tensor.data_ptr, self._plain),
            *map(UntypedStorage.nbytes, self._storages),
            *map(UntypedStorage.data_ptr, self._compact),
        ]
