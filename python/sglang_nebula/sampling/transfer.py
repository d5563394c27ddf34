"""Puts several arrays on the device in one copy, which the host does not wait for."""

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_ALIGNMENT_BYTES = 16  # Triton compiles a kernel again for pointers that are not aligned to this
_DTYPES: dict[np.dtype[Any], torch.dtype] = {
    np.dtype(np.int64): torch.int64,
    np.dtype(np.float32): torch.float32,
    np.dtype(np.uint8): torch.uint8,
}


def upload_arrays(device: torch.device, *arrays: NDArray[Any]) -> list[torch.Tensor]:
    """Put all the arrays on the device in one copy."""
    sizes = (-(-array.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for array in arrays)
    *starts, total = accumulate(sizes, initial=0)
    staging = np.empty(max(total, _ALIGNMENT_BYTES), np.uint8)
    for start, array in zip(starts, arrays, strict=True):
        np.ndarray(array.shape, array.dtype, staging, start)[...] = array
    packed = torch.from_numpy(staging)
    packed = (packed.pin_memory() if device.type == "cuda" else packed).to(device, non_blocking=True)
    return [
        packed[start : start + array.nbytes].view(_DTYPES[array.dtype]).view(array.shape)
        for start, array in zip(starts, arrays, strict=True)
    ]
