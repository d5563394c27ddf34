"""Takes a launch over from SGLang: everything is checked first, then a coordinator replaces the scheduler."""

import logging
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.entrypoints import engine
from sglang.srt.environ import envs

from sglang_nebula.cluster.on_ray.node import private_settings
from sglang_nebula.cluster.processes import run_until_orphaned
from sglang_nebula.compat import graphs
from sglang_nebula.compat.algorithm import algorithm_flags
from sglang_nebula.compat.cpu import detect
from sglang_nebula.compat.hooks import install_hooks
from sglang_nebula.errors import LaunchError, as_launch_error
from sglang_nebula.launch import api, draft_port, files, ray_cluster
from sglang_nebula.launch.pipeline import plan_pipeline
from sglang_nebula.launch.planning import plan_deployment
from sglang_nebula.launch.routes import add_routes
from sglang_nebula.launch.supported import check_flags
from sglang_nebula.protocol.stage import DRAFT, TARGET
from sglang_nebula.srt.coordinator.main import run_coordinator

logger = logging.getLogger(__name__)

_SGLANG_VERSION = "0.5.23"
_MAX_QUEUED_REQUESTS = 65_536
_RAY_SETTINGS = {
    "RAY_DEDUP_LOGS": "0",  # or one worker's lines would hide another's
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a call after the shutdown would start a Ray with Ray's own defaults
}
_REFUSED_VARIABLES = (
    "SGLANG_RUST_SERVER",
    "SGLANG_USE_HND_KVCACHE",
    "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING",
    "SGLANG_ONE_VISIBLE_DEVICE_PER_PROCESS",
)
_REFUSED_IN_A_PIPELINE = ("SGLANG_ENABLE_WEIGHT_LOADER_V2",)  # it leaves a last stage's tied head unloaded


def prepare_launch(server_args: Any, resolve_stock_flags: Callable[[], None]) -> None:
    """Raise LaunchError, or leave `server_args` resolved and carrying its Deployment."""
    mode = server_args.spec_mode
    if version("sglang") != _SGLANG_VERSION:
        raise LaunchError(f"--spec-mode {mode} needs sglang {_SGLANG_VERSION}, not {version('sglang')}")
    for name in _REFUSED_VARIABLES + _REFUSED_IN_A_PIPELINE * (mode == "spexis"):
        if getattr(envs, name).get():
            raise LaunchError(f"{name} is not supported with --spec-mode {mode}")
    depth = check_flags(server_args)
    if server_args.use_ray:
        ray_cluster.check_installed()
    if "sglang.srt.ray.engine" in sys.modules:
        install_hooks({"ray.engine.RayEngine._launch_scheduler_processes": _refuse_ray_engine})
    # The graph hooks matter only in workers. Applying them here too shows a failure before weights load.
    install_hooks(_HOOKS | api.HOOKS | graphs.HOOKS | (draft_port.HOOKS if server_args.nebula_draft_port else {}))
    ranks = {DRAFT: server_args.nebula_draft_tp_size, TARGET: server_args.tp_size}
    # SGLang's own processes have no model to split, and so nothing to put on Ray.
    declare_resolution(server_args, "nebula", tp_size=1, pp_size=1, use_ray=False, **algorithm_flags(depth))
    if mode == "spexis":
        declare_resolution(server_args, "nebula", nebula_target_workers=1)
    with as_launch_error("SGLang cannot use these flags or models"):
        resolve_stock_flags()
    if mode == "nebula":
        deployment = plan_deployment(server_args, depth, ranks)
    else:
        deployment = plan_pipeline(server_args, depth + 1, ranks[TARGET])
    server_args._deployment = deployment
    declare_resolution(
        server_args,
        "nebula",
        max_total_tokens=deployment.arena_tokens,
        max_running_requests=deployment.max_running_requests,
    )
    # A program that runs `sgl.Engine` bounds its own queue, and may well hand over a million prompts at once.
    if server_args.max_queued_requests is None and getattr(server_args, "_from_command_line", False):
        declare_resolution(server_args, "nebula", max_queued_requests=_MAX_QUEUED_REQUESTS)
    if mode == "spexis":
        logger.info("spexis: %d stages, with KV for %d tokens", depth + 1, deployment.arena_tokens)
        return
    for stage, plan in deployment.stages.items():
        count = sum(worker.stage is stage for worker in deployment.workers)
        logger.info("nebula: %d %s workers, each with KV for %d tokens", count, stage, plan.pool_tokens)
    logger.info("nebula: host arenas for %d tokens", deployment.arena_tokens)


def _launch(
    original: Callable[..., Any], cls: type, server_args: Any, port_args: Any, *args: Any, **kwargs: Any
) -> Any:
    if not getattr(server_args, "spec_mode", None):
        return original(cls, server_args, port_args, *args, **kwargs)
    directory, lease = files.make_private(port_args)
    if server_args.enable_metrics:
        files.remove_metrics_at_exit()
    if http_server := sys.modules.get("sglang.srt.entrypoints.http_server"):
        add_routes(http_server, port_args.rpc_ipc_name, TARGET)

    context, deployment = multiprocessing.get_context("spawn"), server_args._deployment
    (reader, writer), (for_front, to_front) = context.Pipe(duplex=False), context.Pipe(duplex=False)
    for_ray = {} if not deployment.ray else _RAY_SETTINGS | ({} if deployment.ray.address else private_settings())
    arguments = (server_args, port_args, files.beside(port_args), os.environ | for_ray, directory, lease, writer)
    process = context.Process(target=run_until_orphaned, args=(os.getpid(), run_coordinator, *arguments))
    processes = [process]
    if deployment.draft_service:
        call = (os.getpid(), draft_port.run_front, deployment, files.beside(port_args), for_front)
        processes.append(context.Process(target=run_until_orphaned, args=call, name=draft_port.PROCESS_NAME))
    # The coordinator computes nothing. Hiding the GPUs keeps its memory off them, and its code the same anywhere.
    # Workers on a CPU inherit its OpenMP settings.
    settings = deployment.workers[0].environment | for_ray
    with _environment(**settings | {"CUDA_VISIBLE_DEVICES": "", "SGLANG_PLATFORM": detect.NAME}):
        for each in processes:
            each.start()
    for end in (writer, lease, for_front):
        end.close()
    infos: list[dict[str, Any]] = []

    def wait_for_ready() -> None:
        with to_front:
            infos.extend(engine._wait_for_scheduler_ready([reader], [process]))
            if deployment.draft_service:
                to_front.send(infos)

    result = engine.SchedulerInitResult(
        scheduler_infos=infos,
        all_child_pids=[each.pid for each in processes],
        wait_for_ready=wait_for_ready,
        block_until_scheduler_exits=process.join,
    )
    return result, processes


def _refuse_ray_engine(original: Callable[..., Any], cls: type, server_args: Any, *args: Any, **kwargs: Any) -> Any:
    if getattr(server_args, "spec_mode", None):
        raise LaunchError("RayEngine is not supported with --spec-mode: use sgl.Engine(use_ray=True)")
    return original(cls, server_args, *args, **kwargs)


def _launch_detokenizer(
    original: Callable[..., Any], cls: type, server_args: Any, port_args: Any, run_detokenizer_process_func: Any
) -> Any:
    run = run_detokenizer_process_func
    if getattr(server_args, "spec_mode", None):
        run = partial(run_until_orphaned, os.getpid(), run)
    return original(cls, server_args, port_args, run)


_HOOKS = {
    "entrypoints.engine.Engine._launch_scheduler_processes": _launch,
    "entrypoints.engine.Engine._launch_detokenizer_subprocesses": _launch_detokenizer,
}


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
