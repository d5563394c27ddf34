"""The coordinator's process."""

from collections.abc import Mapping
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.managers import scheduler

from sglang_nebula.compat import rendezvous
from sglang_nebula.compat.hooks import install_hooks
from sglang_nebula.compat.moving import MAKES_SAMPLING_INFO
from sglang_nebula.protocol.stage import TARGET, Stage
from sglang_nebula.spexis.compat.coordinator import Coordinator
from sglang_nebula.spexis.fleet import PipelineFleet


def _skip(*args: Any) -> None:
    """For work that only a process with a model needs."""


HOOKS = {
    # The launcher has checked the quantisation. Without a GPU in sight, SGLang would reject GPTQ and Marlin here.
    "configs.model_config.ModelConfig._verify_quantization": _skip,
    # Workers sample. This builds tensors of the vocabulary's size, and fails on a stop token outside it.
    MAKES_SAMPLING_INFO: _skip,
}


def run_coordinator(
    server_args: Any,
    port_args: Mapping[Stage, Any],
    environment: dict[str, str],
    directory: str,
    keeper: Connection,
    ready: Connection,
) -> None:
    """`environment` is the launcher's, in which the GPUs are visible. `directory` lasts while `keeper` is open."""
    # First, as workers on a CPU start from a copy of this process.
    fleet = PipelineFleet(server_args._deployment, environment, directory)
    try:
        # SGLang's allocator manages the stages' slots, and the pipeline's scheduler splits prompts into chunks.
        declare_resolution(server_args, "nebula", device="cpu", page_size=1, chunked_prefill_size=-1)
        install_hooks(HOOKS)
        rendezvous.keep_local()
        torch.set_num_threads(1)
        scheduler.Scheduler = partial(Coordinator, fleet=fleet)
        scheduler.run_scheduler_process(server_args, port_args[TARGET], 0, 0, 0, None, ready)
    finally:
        fleet.stop()
        keeper.close()
