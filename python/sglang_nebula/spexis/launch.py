"""The Deployment of `--spec-mode spexis`: one target, with a rank for each share of each stage, and no arena."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from sglang_nebula.cluster.budget import MIN_TOKENS
from sglang_nebula.compat.configs import footprint, has_only_full_attention, load_config
from sglang_nebula.compat.launcher import refuse_variables
from sglang_nebula.errors import LaunchError, as_launch_error
from sglang_nebula.heads.format import WEIGHTS, AdapterConfig, AdapterShape, read_config
from sglang_nebula.launch.deployment import Deployment, StagePlan
from sglang_nebula.launch.devices import checked_gpus, gpu_room, place_workers, plan_workers
from sglang_nebula.launch.heads import blaming, check_head, plan_predictor
from sglang_nebula.launch.settings import (
    PLAIN_BACKENDS,
    host_room,
    limits,
    model_flags,
    plain_backend,
    prefill_chunk,
    settle_budget,
)
from sglang_nebula.launch.supported import given_flags
from sglang_nebula.policy.settings import MAX_RUNNING_REQUESTS
from sglang_nebula.protocol.stage import TARGET
from sglang_nebula.spexis.compat.arguments import layers_of_stage, resolved_flags
from sglang_nebula.spexis.settings import PipelinePolicy

_MAX_ROWS = {"cuda": 256, "cpu": 64}  # of a step, unless the user sets a limit
_FIXED_FLAGS = {"page_size": 1, "disable_overlap_schedule": True}  # SGLang has no overlap loop in a pipeline


def plan_pipeline(server_args: Any, stages: int, tp_size: int) -> Deployment:
    refuse_variables(("SGLANG_ENABLE_WEIGHT_LOADER_V2",), "spexis")  # it leaves a last stage's tied head unloaded
    args, given = resolved_flags(server_args), given_flags(server_args)
    visible, ranks = checked_gpus(args), {TARGET: stages * tp_size}
    flags = model_flags(TARGET, args, given)
    flags.setdefault("attention_backend", plain_backend(args, given))
    if args.device != "cpu" and flags["attention_backend"] not in PLAIN_BACKENDS:
        raise LaunchError(f"--spec-mode spexis needs an --attention-backend of {' or '.join(PLAIN_BACKENDS)}")
    config = load_config(flags)
    if config.is_multimodal or not has_only_full_attention(config):
        raise LaunchError(f"--spec-mode spexis needs a text model with full attention, which {args.model_path} is not")
    if stages > config.num_hidden_layers:
        raise LaunchError(f"--pp-size {stages} is more than the {config.num_hidden_layers} layers of {args.model_path}")
    with as_launch_error("cannot split the layers"):
        bounds = [layers_of_stage(config.num_hidden_layers, stage, stages) for stage in range(stages)]
    adapter, predictor = _plan_adapter(args, config, bounds[0][1]), plan_predictor(args, config, bounds[0][1])

    # Every rank is given the room that the fullest needs.
    share = max(end - start for start, end in bounds) / config.num_hidden_layers
    sizes = footprint(config, flags, given.get("max_total_tokens"), tp_size, share)
    if adapter:
        sizes = replace(
            sizes,
            weight_bytes=sizes.weight_bytes + (adapter / WEIGHTS).stat().st_size,
            token_bytes=sizes.token_bytes + 2 * AdapterShape(1).head_dim * 4,
        )
    if 0 < len(visible) < ranks[TARGET]:
        raise LaunchError(f"--pp-size and --tp-size need {ranks[TARGET]} GPUs, but {len(visible)} are visible")
    placements = place_workers(args, len(visible), ranks)
    rooms = [gpu_room(gpu, args.mem_fraction_static) for gpu in range(len(visible))]
    budget = settle_budget(given, placements, {TARGET: sizes}, host_room(args, given), rooms, arena_tokens=0)
    if (tokens := budget.pool_tokens[TARGET]) < MIN_TOKENS:
        raise LaunchError(f"--max-total-tokens must be at least {MIN_TOKENS}")

    max_running = min(args.max_running_requests or MAX_RUNNING_REQUESTS, tokens // 2)
    max_batch = min(args.nebula_target_batch or _MAX_ROWS[args.device], max_running)
    runner_sizes = {
        "pp_size": stages,
        "tp_size": tp_size,
        "max_total_tokens": tokens,
        "max_running_requests": max_running,
        "chunked_prefill_size": args.chunked_prefill_size,
        "mem_fraction_static": 0.99,  # the budget has set memory aside already
    }
    plan = StagePlan(
        function="sglang_nebula.spexis.compat.stage_main:run_stage",
        server_args={"cuda_graph_max_bs_decode": max_batch} | flags | _FIXED_FLAGS | runner_sizes,
        ranks=len(placements),
        weight_bytes=sizes.weight_bytes,
        token_bytes=sizes.token_bytes,
        pool_bytes=tokens * sizes.token_bytes,
        pool_tokens=tokens,
        spare_pages=0,
        max_length=min(config.context_len, tokens),
        max_batch=max_batch,
        batch_limit=max_batch,
        costs=None,
    )
    return Deployment(
        function="sglang_nebula.spexis.compat.main:run_coordinator",
        policy=PipelinePolicy(
            depth=stages - 1,
            stages=stages,
            drop_share=args.spexis_drop_share,
            adapter=adapter,
            prefill_chunk=prefill_chunk(args),
            length_aware=args.nebula_length_aware == "on",
        ),
        limits=limits(args),
        stages={TARGET: plan},
        workers=plan_workers(placements, visible, ranks),
        gpus=dict(zip(visible, rooms, strict=True)),
        arena_tokens=tokens,
        max_running_requests=max_running,
        target_vocab_size=config.vocab_size,
        services={},
        ray=None,
        predictor=predictor,
    )


def _plan_adapter(args: Any, config: Any, exit_layer: int) -> Path | None:
    if args.spexis_adapter is None:
        return None
    with blaming("--spexis-adapter"):
        folder = Path(args.spexis_adapter).absolute()
        check_head(folder, read_config(folder, AdapterConfig).base, config, exit_layer)
    return folder
