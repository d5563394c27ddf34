"""Profiles of real models: measured by the code that serves, or sized from their configs."""

import os
import platform
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import torch

from sglang_nebula.cluster.processes import spawn, stop
from sglang_nebula.compat.configs import count_parameters, footprint, load_config
from sglang_nebula.compat.flags import NebulaServerArgs, resolved
from sglang_nebula.compat.head_configs import load_pooled_head
from sglang_nebula.compat.process import resolve_flags
from sglang_nebula.errors import LaunchError
from sglang_nebula.kv.arena import create_arena
from sglang_nebula.launch.deployment import Assignment, Deployment, WorkerPlan
from sglang_nebula.launch.devices import gpu_room
from sglang_nebula.launch.pooled_heads import KINDS
from sglang_nebula.launch.stock import stock_algorithm
from sglang_nebula.profiles.estimate import Shape
from sglang_nebula.profiles.format import FORMAT, HeadProfile, ModelProfile, PairProfile, version_for
from sglang_nebula.profiles.scaling import timings
from sglang_nebula.protocol.stage import Stage
from sglang_nebula.worker.calibration import SHORT_CONTEXT, Measurement


def read_shapes(flags: dict[str, Any]) -> dict[Stage, Shape]:
    """From a server's `flags`. It needs only the models' configs."""
    args, own = NebulaServerArgs(**flags), {name: flags[name] for name in ("dtype", "trust_remote_code")}
    target = load_config(own | {"model_path": args.model_path})
    own["model_path"] = args.speculative_draft_model_path
    if (algorithm := stock_algorithm(args)) is None:
        return {Stage.DRAFT: _shape(load_config(own)), Stage.TARGET: _shape(target)}
    if algorithm not in KINDS:
        raise LaunchError(f"{algorithm} runs only inside the targets, and so has no profile")
    draft = load_pooled_head(own | {"dtype": str(target.dtype).removeprefix("torch.")}, target.context_len)
    head = msgspec.convert(
        {"algorithm": algorithm, "feature_bytes": draft.hidden_size * target.dtype.itemsize}, HeadProfile
    )
    return {Stage.DRAFT: _shape(draft)._replace(head=head), Stage.TARGET: _shape(target)}


def _shape(config: Any) -> Shape:
    sizes, parameters = footprint(config, {"model_path": config.model_path}, None), sum(count_parameters(config))
    return Shape(config.model_path, config.num_hidden_layers, parameters, sizes.weight_bytes, sizes.token_bytes)


def measure_pair(flags: dict[str, Any]) -> PairProfile:
    """Time each model alone, as a worker of a server with one drafter and one target would run it."""
    server_args = resolve_flags(flags | {"spec_mode": "nebula", "nebula_draft_workers": 1, "nebula_target_workers": 1})
    args, deployment = resolved(server_args), server_args._deployment
    on_cpu = args.device == "cpu"

    models, shapes = {}, read_shapes(flags | {"dtype": args.dtype})
    for worker in deployment.workers:
        plan = deployment.stages[worker.stage]
        shape = shapes[worker.stage]
        costs, rounds, plain = _measure(deployment, worker)
        steps = deployment.policy.depth if worker.stage is Stage.DRAFT else 1
        # Two workers may have shared the one GPU, but a profile describes a worker with a device to itself.
        room = 0 if on_cpu else gpu_room(0, args.mem_fraction_static) - shape.weight_bytes
        models[worker.stage] = ModelProfile(
            model=shape.model,
            weight_bytes=shape.weight_bytes,
            kv_bytes_per_token=shape.kv_bytes_per_token,
            kv_tokens=max(room // shape.kv_bytes_per_token, plan.pool_tokens),
            round_ms=timings(rounds),
            prefill_ms=timings(costs.prefill),
            context_us_per_token=round(costs.seconds_per_context_token * steps * 1e6, 4),
            restore_gb_per_s=round(costs.restore_bytes_per_s / 1e9, 4),
            write_back_gb_per_s=round(costs.write_back_bytes_per_s / 1e9, 4),
            plain_ms=timings(plain) or None,
        )

    threads = int((os.environ | deployment.workers[0].environment)["OMP_NUM_THREADS"])
    return PairProfile(
        format=FORMAT,
        version=version_for(shapes[Stage.DRAFT].head),
        head=shapes[Stage.DRAFT].head,
        origin="measured",
        device=args.device,
        hardware=f"{_cpu_name()} ({threads} cores)" if on_cpu else torch.cuda.get_device_name(0),
        sources=[f"sglang-nebula profile, with dtype {args.dtype} and torch {torch.__version__}"],
        depth=deployment.policy.depth,
        context=SHORT_CONTEXT,
        draft=models[Stage.DRAFT],
        target=models[Stage.TARGET],
        parallel_workers=max(len(os.sched_getaffinity(0)) // threads, 1) if on_cpu else None,
    )


def _measure(deployment: Deployment, worker: WorkerPlan) -> Measurement:
    package = "pooled_heads" if deployment.head and worker.stage is Stage.DRAFT else worker.stage
    with tempfile.TemporaryFile() as result, _arena(deployment, worker.stage) as arena:
        process = spawn(
            f"sglang_nebula.{package}.main:measure",
            Assignment(deployment, worker, None),
            os.environ | worker.environment,
            [arena, result.fileno()],
        )
        try:
            if code := process.wait():
                raise LaunchError(f"measuring the {worker.stage} model failed with code {code}; its log is above")
        finally:
            stop(process)
        result.seek(0)
        return msgspec.json.decode(result.read(), type=Measurement)


@contextmanager
def _arena(deployment: Deployment, stage: Stage) -> Iterator[int]:
    descriptor = create_arena(stage, deployment.arena_pages(stage), deployment.stages[stage].token_bytes)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
