"""Triton kernels for sglang-nebula. Each has a torch twin, which runs when the tensors are not on a GPU."""
