"""Profiles of real models, measured by the code that serves."""

import os
import platform
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
import torch

from sglang_nebula.cluster.processes import spawn, stop
from sglang_nebula.cluster.ranks import RankProcesses
from sglang_nebula.cluster.sites import new_meeting_place
from sglang_nebula.compat.flags import resolved
from sglang_nebula.compat.process import resolve_flags
from sglang_nebula.errors import LaunchError
from sglang_nebula.kv.arena import create_arena
from sglang_nebula.launch.deployment import Assignment, Deployment, WorkerPlan
from sglang_nebula.launch.devices import gpu_room
from sglang_nebula.launch.shapes import read_shapes
from sglang_nebula.profiles.architecture import bytes_per_slot
from sglang_nebula.profiles.format import FORMAT, VERSION, ModelProfile, PairProfile
from sglang_nebula.profiles.hardware import interconnect_for
from sglang_nebula.profiles.scaling import timings
from sglang_nebula.protocol.stage import Stage
from sglang_nebula.worker.calibration import SHORT_CONTEXT, Measurement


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
        room = 0 if on_cpu else plan.ranks * gpu_room(0, args.mem_fraction_static) - shape.weight_bytes
        slot_bytes = bytes_per_slot(shape.architecture, shape.kv_bytes_per_token, plan.ranks)
        models[worker.stage] = ModelProfile(
            model=shape.model,
            weight_bytes=shape.weight_bytes,
            kv_bytes_per_token=shape.kv_bytes_per_token,
            kv_tokens=max(room // slot_bytes, plan.pool_tokens),
            devices=plan.ranks,
            round_ms=timings(rounds),
            prefill_ms=timings(costs.prefill),
            context_us_per_token=round(costs.seconds_per_context_token * steps * 1e6, 4),
            restore_gb_per_s=round(costs.restore_bytes_per_s / 1e9, 4),
            write_back_gb_per_s=round(costs.write_back_bytes_per_s / 1e9, 4),
            plain_ms=timings(plain) or None,
            architecture=shape.architecture,
        )

    threads = int((os.environ | deployment.workers[-1].environment)["OMP_NUM_THREADS"])
    threads *= deployment.stages[deployment.workers[-1].stage].ranks
    hardware = f"{_cpu_name()} ({threads} cores)" if on_cpu else torch.cuda.get_device_name(0)
    return PairProfile(
        format=FORMAT,
        version=VERSION,
        head=shapes[Stage.DRAFT].head,
        origin="measured",
        device=args.device,
        hardware=hardware,
        interconnect=None if on_cpu else interconnect_for(hardware),
        sources=[f"sglang-nebula profile, with dtype {args.dtype} and torch {torch.__version__}"],
        depth=deployment.policy.depth,
        context=SHORT_CONTEXT,
        draft=models[Stage.DRAFT],
        target=models[Stage.TARGET],
        parallel_workers=max(len(os.sched_getaffinity(0)) // threads, 1) if on_cpu else None,
    )


def _measure(deployment: Deployment, worker: WorkerPlan) -> Measurement:
    package = "pooled_heads" if deployment.head and worker.stage is Stage.DRAFT else worker.stage
    plan, function = deployment.stages[worker.stage], f"sglang_nebula.{package}.main:measure"
    with tempfile.TemporaryFile() as result, ExitStack() as stack:

        def held(descriptor: int) -> int:
            stack.callback(os.close, descriptor)
            return descriptor

        place, sizes = held(new_meeting_place()), (deployment.arena_pages(worker.stage), plan.token_bytes)
        arenas = [held(create_arena(worker.stage, *sizes)) for _ in range(plan.num_arenas or plan.ranks)]
        members = []
        for rank in range(plan.ranks):
            argument, handed = (Assignment(deployment, worker, None), rank), [place, arenas[rank % len(arenas)]]
            members.append(spawn(function, argument, os.environ | worker.environment, [*handed, result.fileno()]))
            stack.callback(stop, members[-1])
        ranks = RankProcesses(members)
        while (code := ranks.poll()) is None:
            time.sleep(0.1)
        if code:
            raise LaunchError(f"measuring the {worker.stage} model failed with code {code}; its log is above")
        result.seek(0)
        return msgspec.json.decode(result.read(), type=Measurement)


def _cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
