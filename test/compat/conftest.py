import pytest

from sglang_nebula.compat.algorithm import algorithm_flags
from sglang_nebula.compat.loading import load_runner
from sglang_nebula.launch.supported import MAX_DEPTH


@pytest.fixture(scope="session")
def runner(models):
    """SGLang can be brought up only once in a process."""
    sizes = {"max_total_tokens": 1024, "max_running_requests": 160, "context_length": 64, "cuda_graph_bs_decode": [4]}
    flags = {"model_path": models.llama, "device": "cpu", "mem_fraction_static": 0.99, "log_level": "error"}
    return load_runner(flags | sizes | algorithm_flags(MAX_DEPTH))
