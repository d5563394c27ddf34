"""Records what the host does with tensors around a model's passes, and which of it would wait for a GPU.

On a CPU every tensor stands for one on the device. The passes themselves are left out, and so are the torch twins of
Triton kernels, each of which is one launch on a GPU.
"""

import contextlib
import pkgutil
from collections import Counter

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_KERNELS = (
    "sgl_kernel_nebula.sampling.sample_torch",
    "sgl_kernel_nebula.sampling.greedy_on_cpu",
    "sgl_kernel_nebula.floors.floors_torch",
    "sgl_kernel_nebula.masks.mask_torch",
    "sgl_kernel_nebula.penalties.penalize_torch",
    "sglang.srt.model_executor.forward_batch_info.compute_position",
)
_READING_METHODS = {"tolist", "numpy", "cpu", "__array__"}  # on a CPU, these reach no operator
# Each returns a number, or a tensor whose size depends on the values.
_READING_OPERATORS = {
    *("_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique2", "unique_dim", "unique_consecutive", "repeat_interleave"),
}


class HostWork(contextlib.ExitStack):
    def __init__(self, runner):
        super().__init__()
        self.operations, self.waits, self.modes = Counter(), [], []
        self._runner = runner

    def __enter__(self):
        patch, forward = self.enter_context(pytest.MonkeyPatch.context()), self._runner.forward

        def run_pass(batch):
            self.modes.append(batch.forward_mode)
            return forward(batch)

        patch.setattr(self._runner, "forward", self.as_one_launch("pass", run_pass))
        for name in _KERNELS:
            patch.setattr(name, self.as_one_launch(name, pkgutil.resolve_name(name)))
        self.enter_context(_Calls(self))
        self.enter_context(_Operators(self))
        return self

    def as_one_launch(self, name, function):
        def launch(*args, **kwargs):
            self.operations[name] += 1
            with torch._C.DisableTorchFunction(), _disable_current_modes():
                return function(*args, **kwargs)

        return launch


class _Calls(TorchFunctionMode):
    def __init__(self, work):
        super().__init__()
        self._work = work

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        self._work.operations[name] += 1
        if name in _READING_METHODS:
            self._work.waits.append(name)
        elif name in ("tensor", "as_tensor") and "device" in kwargs:
            self._work.waits.append("a copy from pageable memory")
        elif name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else [args[1]]
            self._work.waits += ["a list as an index" for index in indices if isinstance(index, list)]
        return function(*args, **kwargs)


class _Operators(TorchDispatchMode):
    def __init__(self, work):
        super().__init__()
        self._work = work

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        self._work.operations[f"aten.{name}"] += 1
        indices = args[1] if name in ("index", "index_put", "index_put_") else ()
        if name in _READING_OPERATORS or any(each is not None and each.dtype is torch.bool for each in indices):
            self._work.waits.append(name)
        return operator(*args, **(kwargs or {}))
