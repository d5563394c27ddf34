"""The draft port's process: SGLang's HTTP server, tokenizer and detokenizer, set up for the draft model.

It has no scheduler of its own. The router serves both ports.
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

from sglang_nebula.cluster.processes import run_until_orphaned
from sglang_nebula.compat import api
from sglang_nebula.compat.flags import NebulaServerArgs
from sglang_nebula.compat.front_end import routes_endpoint
from sglang_nebula.compat.hooks import Hook, install_hooks
from sglang_nebula.compat.routes import add_routes
from sglang_nebula.errors import UnsupportedError
from sglang_nebula.launch.deployment import Deployment
from sglang_nebula.protocol.stage import DRAFT

PROCESS_NAME = "draft-port"


def run_front(deployment: Deployment, port_args: Any, scheduler_infos: Connection) -> None:
    """`scheduler_infos` arrive when the router is ready."""

    def launch(original: Callable[..., Any], cls: type, **kwargs: Any) -> Any:
        detokenizer = partial(run_until_orphaned, os.getpid(), kwargs.pop("run_detokenizer_process_func"))
        return original(cls, **kwargs, run_detokenizer_process_func=detokenizer, port_args=port_args)

    def await_router(*args: Any) -> tuple[Any, list[Any]]:
        infos: list[dict[str, Any]] = []
        return SchedulerInitResult(infos, wait_for_ready=lambda: infos.extend(scheduler_infos.recv())), []

    def refuse_pause(*args: Any) -> None:
        raise UnsupportedError("pausing or continuing from the draft port")

    load_plugins()
    http_server = importlib.import_module("sglang.srt.entrypoints.http_server")
    engine = "entrypoints.engine.Engine"
    hooks: dict[str, Hook] = {
        f"{engine}._launch_subprocesses": launch,
        f"{engine}._launch_scheduler_processes": await_router,
        # The launcher has checked the quantisation. Without a GPU in sight, SGLang would reject GPTQ and Marlin here.
        "configs.model_config.ModelConfig._verify_quantization": lambda *args: None,
    }
    for name in ("pause", "continue"):
        hooks[f"managers.tokenizer_manager.TokenizerManager.{name}_generation"] = refuse_pause
    install_hooks(api.HOOKS | hooks)
    server_args = NebulaServerArgs(**deployment.services[DRAFT].server_args)
    server_args.resolve_once()
    server_args._deployment = deployment
    add_routes(http_server, routes_endpoint(port_args), DRAFT)
    http_server.launch_server(server_args)
    sys.exit(1)  # unless the launcher asked for this, it must take it for a failure


async def _drain_both(original: Callable[..., Any], manager: Any) -> None:
    """On SIGTERM, the router must outlast the draft port's requests too."""
    while not manager.gracefully_exit:
        await asyncio.sleep(0.5)
    watchdog = manager._subprocess_watchdog
    for front in [each for each in watchdog._processes if each.name == PROCESS_NAME] if watchdog else ():
        watchdog._processes = [each for each in watchdog._processes if each is not front]
        front.terminate()
        while front.is_alive():
            await asyncio.sleep(0.1)
    await original(manager)


LAUNCHER_HOOKS = {"managers.tokenizer_manager.TokenizerManager.sigterm_watchdog": _drain_both}
