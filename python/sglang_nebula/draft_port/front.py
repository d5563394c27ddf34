"""`--nebula-draft-port`: a second SGLang HTTP server, tokenizer and detokenizer, set up for the draft model.

It has no scheduler of its own. The coordinator serves both.
"""

import asyncio
import importlib
import os
import sys
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from sglang.srt.entrypoints.engine import SchedulerInitResult
from sglang.srt.plugins import load_plugins
from sglang.srt.utils.network import is_port_available

from sglang_nebula.cluster.processes import run_until_orphaned
from sglang_nebula.compat.flags import NebulaServerArgs
from sglang_nebula.compat.hooks import install_hooks
from sglang_nebula.errors import LaunchError, UnsupportedError
from sglang_nebula.launch import api
from sglang_nebula.launch.deployment import Deployment
from sglang_nebula.launch.routes import add_routes
from sglang_nebula.launch.supported import flag_group
from sglang_nebula.protocol.stage import DRAFT
from sglang_nebula.srt.coordinator import main

PROCESS_NAME = "draft-port"
NUM_PROCESSES = 2
_LAST_PORT = 65535
_MODEL_FLAGS = {"model_path", "revision", "trust_remote_code", "download_dir", "json_model_override_args"}
# Of the main port's flags for serving, all apply here but those that describe the target, or a port.
_NOT_SHARED = (
    "port",
    "sidecar",
    "served_model_name",
    "tokenizer_path",
    "chat_template",
    "hf_chat_template_name",
    "completion_template",
    "preferred_sampling_params",
    "warmups",
    "detokenizer_worker_num",
)
_ALSO_SHARED = {"log_level", "log_level_http", "enable_priority_scheduling", "default_priority_value"}


def plan_front(args: Any, given: dict[str, Any], flags: dict[str, Any], max_length: int) -> dict[str, Any]:
    """Its flags, from the server's and the drafters'."""
    port = args.nebula_draft_port
    if port == args.port or port > _LAST_PORT or not is_port_available(port):
        raise LaunchError(f"--nebula-draft-port {port} is not a free port, other than --port")
    shared = {
        name: value
        for name, value in given.items()
        if name in _ALSO_SHARED or (flag_group(name) == "serving" and not name.startswith(_NOT_SHARED))
    }
    model = {name: value for name, value in flags.items() if name in _MODEL_FLAGS}
    return shared | model | {"port": port, "context_length": max_length}


def run_front(deployment: Deployment, port_args: Any, scheduler_infos: Connection) -> None:
    """`scheduler_infos` arrive when the coordinator is ready."""
    assert deployment.draft_service

    def launch(original: Callable[..., Any], cls: type, **kwargs: Any) -> Any:
        detokenizer = partial(run_until_orphaned, os.getpid(), kwargs.pop("run_detokenizer_process_func"))
        return original(cls, **kwargs, run_detokenizer_process_func=detokenizer, port_args=port_args)

    def await_coordinator(*args: Any) -> tuple[Any, list[Any]]:
        infos: list[dict[str, Any]] = []
        return SchedulerInitResult(infos, wait_for_ready=lambda: infos.extend(scheduler_infos.recv())), []

    def refuse_pause(*args: Any) -> None:
        raise UnsupportedError("pausing or continuing from the draft port")

    load_plugins()
    http_server = importlib.import_module("sglang.srt.entrypoints.http_server")
    engine = "entrypoints.engine.Engine"
    hooks: dict[str, api.Hook] = {
        f"{engine}._launch_subprocesses": launch,
        f"{engine}._launch_scheduler_processes": await_coordinator,
    }
    for name in ("pause", "continue"):
        hooks[f"managers.tokenizer_manager.TokenizerManager.{name}_generation"] = refuse_pause
    install_hooks({**main.HOOKS, **api.HOOKS, **hooks})
    server_args = NebulaServerArgs(**deployment.draft_service.server_args)
    server_args.resolve_once()
    server_args._deployment = deployment
    add_routes(http_server, port_args.rpc_ipc_name, DRAFT)
    http_server.launch_server(server_args)
    sys.exit(1)  # unless the launcher asked for this, it must take it for a failure


async def _drain_both(original: Callable[..., Any], manager: Any) -> None:
    """On SIGTERM, the coordinator must outlast the draft port's requests too."""
    while not manager.gracefully_exit:
        await asyncio.sleep(0.5)
    watchdog = manager._subprocess_watchdog
    for front in [each for each in watchdog._processes if each.name == PROCESS_NAME] if watchdog else ():
        watchdog._processes = [each for each in watchdog._processes if each is not front]
        front.terminate()
        while front.is_alive():
            await asyncio.sleep(0.1)
    await original(manager)


HOOKS = {"managers.tokenizer_manager.TokenizerManager.sigterm_watchdog": _drain_both}
