"""Where PyTorch's C++ objects keep a tensor's storage, so that native code can read its size quickly."""

import ctypes

import torch


def find_storage_offsets() -> tuple[int, ...] | None:
    """The byte offsets of the TensorImpl in a Python tensor, of the StorageImpl in the TensorImpl, and of the
    address and the size in the StorageImpl. None if a probe of known values does not show them all.
    """

    def offset(address: int, value: int, nbytes: int = 64) -> int:
        """Both C++ objects are longer than the default `nbytes`."""
        return 8 * list((ctypes.c_uint64 * (nbytes // 8)).from_address(address)).index(value)

    try:
        # Borrowed memory is not counted by a budget, and its address is in only one field of the storage.
        tensor = torch.frombuffer(bytearray(1237), dtype=torch.uint8)
        storage = tensor.untyped_storage()
        return (
            offset(id(tensor), tensor._cdata, torch.Tensor.__basicsize__),
            offset(tensor._cdata, storage._cdata),
            offset(storage._cdata, storage.data_ptr()),
            offset(storage._cdata, storage.nbytes()),
        )
    except Exception:
        return None
