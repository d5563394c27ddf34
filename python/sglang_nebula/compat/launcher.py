"""Hooks on SGLang's launcher, which start our processes in place of its scheduler."""

import multiprocessing
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from sglang.srt.entrypoints import engine
from sglang.srt.environ import envs
from torch.utils._pytree import tree_map_only

from sglang_nebula.cluster.on_ray.node import private_settings
from sglang_nebula.cluster.processes import run_until_orphaned
from sglang_nebula.compat import api, files, graphs, stopping
from sglang_nebula.compat.cpu import detect
from sglang_nebula.compat.front_end import routes_endpoint
from sglang_nebula.compat.hooks import install_hooks
from sglang_nebula.compat.routes import add_routes
from sglang_nebula.errors import LaunchError
from sglang_nebula.protocol.stage import TARGET

_SGLANG_VERSION = "0.5.23"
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


def take_over(mode: str) -> None:
    """Check that this SGLang is one that our hooks fit, and install them."""
    if version("sglang") != _SGLANG_VERSION:
        raise LaunchError(f"--spec-mode {mode} needs sglang {_SGLANG_VERSION}, not {version('sglang')}")
    refuse_variables(_REFUSED_VARIABLES, mode)
    if "sglang.srt.ray.engine" in sys.modules:
        install_hooks({"ray.engine.RayEngine._launch_scheduler_processes": _refuse_ray_engine})
    # The graph hooks matter only in workers. Applying them here too shows a failure before weights load.
    install_hooks(_HOOKS | api.HOOKS | graphs.HOOKS)


def refuse_variables(names: tuple[str, ...], mode: str) -> None:
    for name in names:
        if getattr(envs, name).get():
            raise LaunchError(f"{name} is not supported with --spec-mode {mode}")


def _launch(
    original: Callable[..., Any], cls: type, server_args: Any, port_args: Any, *args: Any, **kwargs: Any
) -> Any:
    if not getattr(server_args, "spec_mode", None):
        return original(cls, server_args, port_args, *args, **kwargs)
    directory, keeper = files.make_private(port_args)
    if server_args.enable_metrics:
        files.remove_metrics_at_exit()
    if server_args.tokenizer_worker_num > 1:
        envs.SGLANG_HTTP_SERVER_APP_PATH.set("sglang_nebula.compat.http_worker:app")
    elif http_server := sys.modules.get("sglang.srt.entrypoints.http_server"):
        add_routes(http_server, routes_endpoint(port_args), TARGET)

    context, deployment = multiprocessing.get_context("spawn"), server_args._deployment
    (reader, writer), (greetings, to_services) = context.Pipe(duplex=False), context.Pipe(duplex=False)
    sockets = {TARGET: port_args} | {stage: files.beside(port_args, stage) for stage in deployment.services}
    for_ray = {} if not deployment.ray else _RAY_SETTINGS | ({} if deployment.ray.address else private_settings())

    def child(function: str, *arguments: object, name: str | None = None) -> Any:
        call = os.getpid(), pkgutil.resolve_name(function), *arguments
        return context.Process(target=run_until_orphaned, args=call, name=name)

    router = child(deployment.function, server_args, sockets, os.environ | for_ray, directory, keeper, writer)
    processes = [router] + [
        child(service.function, deployment, sockets[stage], greetings, name=service.name)
        for stage, service in deployment.services.items()
    ]
    # The router computes nothing. Hiding the GPUs keeps its memory off them, and its code the same anywhere.
    # Workers on a CPU inherit its OpenMP settings.
    settings = deployment.workers[0].environment | for_ray
    with _environment(**settings | {"CUDA_VISIBLE_DEVICES": "", "SGLANG_PLATFORM": detect.NAME}):
        for each in processes:
            each.start()
    for end in (writer, keeper, greetings):
        end.close()
    if server_args.tokenizer_worker_num > 1:
        stopping.tell_http_processes_first(processes[1:])
    infos: list[dict[str, Any]] = []

    def wait_for_ready() -> None:
        with to_services:
            infos.extend(engine._wait_for_scheduler_ready([reader], [router]))
            for _ in deployment.services:
                to_services.send(infos)

    result = engine.SchedulerInitResult(
        scheduler_infos=infos,
        all_child_pids=[each.pid for each in processes],
        wait_for_ready=wait_for_ready,
        block_until_scheduler_exits=router.join,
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


def _serialize_tensors(original: Callable[..., Any], front: Any, tensors: Any, load_format: str | None) -> Any:
    """A handle to a tensor opens only once, so each rank of each target needs its own. It sees only its own GPUs."""
    if getattr(front.server_args, "spec_mode", None) != "nebula" or load_format == "flattened_bucket":
        return original(front, tensors, load_format)
    is_adapter = isinstance(tensors, dict)  # which the router reads, once
    workers = front.get_server_info()["internal_states"][0]["nebula"]["workers"]
    targets = sum(each["role"] == TARGET for each in workers)
    if is_adapter or targets > 1:
        tensors = tree_map_only(torch.Tensor, torch.Tensor.cpu, tensors)
    count = 1 if is_adapter else targets * front.server_args._deployment.stages[TARGET].ranks
    return [original(front, tensors, load_format)[0] for _ in range(count)]


_HOOKS: dict[str, Callable[..., Any]] = {
    "entrypoints.engine.Engine._serialize_tensors_per_rank": _serialize_tensors,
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
