"""Sets a process up as SGLang does its schedulers: the flags, the log and tracing."""

import faulthandler
from typing import Any

from sglang.srt.arg_groups.lora_hook import check_lora_server_args
from sglang.srt.observability.trace import process_tracing_init, trace_set_thread_info
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, get_observability, publish
from sglang.srt.utils import configure_logger, suppress_other_loggers

from sglang_nebula.compat.flags import NebulaServerArgs


def resolve_flags(flags: dict[str, Any]) -> Any:
    """SGLang's ServerArgs, resolved."""
    load_plugins()
    server_args = NebulaServerArgs(**flags)
    server_args.resolve_once()
    check_lora_server_args(server_args)  # which also parses them
    return server_args


def enter(server_args: Any, log_prefix: str, rank: int = 0, gpu: int = 0) -> None:
    """`server_args` has been resolved."""
    faulthandler.enable()
    configure_logger(server_args, prefix=log_prefix)
    suppress_other_loggers()
    publish(server_args, role="scheduler", ranks=SpawnRanks(world_rank=rank, dp_rank=None, gpu_id=gpu))
    if (flags := get_observability()).enable_trace:
        process_tracing_init(flags.otlp_traces_endpoint, flags.otlp_service_name, trace_modules=flags.trace_modules)
        trace_set_thread_info("Scheduler", rank)
