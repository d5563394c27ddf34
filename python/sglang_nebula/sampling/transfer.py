"""Puts arrays on the device in one copy, which the host does not wait for."""

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Column = NDArray[np.int64]

_ALIGNMENT_BYTES = 16  # Triton compiles a kernel again for pointers that are not aligned to this
_DTYPES: dict[np.dtype[Any], torch.dtype] = {
    np.dtype(np.int64): torch.int64,
    np.dtype(np.float32): torch.float32,
    np.dtype(np.uint8): torch.uint8,
}


def upload_array(device: torch.device, array: NDArray[Any]) -> torch.Tensor:
    """The caller must not change the array afterwards."""
    host = torch.from_numpy(array)
    return host if device.type == "cpu" else host.pin_memory().to(device, non_blocking=True)


def upload_arrays(device: torch.device, *arrays: NDArray[Any]) -> list[torch.Tensor]:
    """Put all the arrays on the device in one copy."""
    sizes = (-(-array.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for array in arrays)
    *starts, total = accumulate(sizes, initial=0)
    staging = np.empty(max(total, _ALIGNMENT_BYTES), np.uint8)
    for start, array in zip(starts, arrays, strict=True):
        np.ndarray(array.shape, array.dtype, staging, start)[...] = array
    packed = upload_array(device, staging)
    return [
        packed[start : start + array.nbytes].view(_DTYPES[array.dtype]).view(array.shape)
        for start, array in zip(starts, arrays, strict=True)
    ]
