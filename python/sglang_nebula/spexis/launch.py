"""The Deployment of `--spec-mode spexis`: one target, with a rank for each share of each stage, and no arena."""

import os
import socket
from dataclasses import replace
from pathlib import Path
from typing import Any

from sglang_nebula.cluster.budget import MIN_TOKENS
from sglang_nebula.cluster.network import interface_with
from sglang_nebula.compat.configs import footprint
from sglang_nebula.compat.flags import flag_name, resolved
from sglang_nebula.compat.launcher import refuse_variables
from sglang_nebula.compat.layouts import is_recurrent
from sglang_nebula.errors import LaunchError, as_launch_error
from sglang_nebula.heads.format import WEIGHTS, AdapterConfig, AdapterShape, read_config
from sglang_nebula.launch.deployment import Deployment, Nodes, StagePlan
from sglang_nebula.launch.devices import checked_gpus, gpu_room, place_workers, plan_workers
from sglang_nebula.launch.heads import blaming, check_head, plan_predictor
from sglang_nebula.launch.models import PlannedModel, read_model
from sglang_nebula.launch.planning import longest_request
from sglang_nebula.launch.settings import host_room, limits, model_flags, prefill_chunk, scheduler_flags, settle_budget
from sglang_nebula.launch.supported import given_flags
from sglang_nebula.policy.settings import MAX_RUNNING_REQUESTS
from sglang_nebula.protocol.stage import TARGET
from sglang_nebula.spexis.compat.arguments import can_be_split, layers_of_stage
from sglang_nebula.spexis.settings import PipelinePolicy

_MAX_ROWS = {"cuda": 256, "cpu": 64}  # of a step, unless the user sets a limit
_RESERVE = "SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION"
# These may differ from node to node. The first node's sizes hold for all.
_OF_ONE_NODE = (
    *(*Nodes.SIZES, "node_rank", "model_path", "tokenizer_path", "download_dir", "served_model_name", "log_level"),
)


def plan_pipeline(server_args: Any, stages: int, tp_size: int) -> Deployment:
    refuse_variables(("SGLANG_ENABLE_WEIGHT_LOADER_V2",), "spexis")  # it leaves a last stage's tied head unloaded
    args, given = resolved(server_args), given_flags(server_args)
    visible, ranks = checked_gpus(args), {TARGET: stages * tp_size // server_args.nnodes}  # of this node
    flags = model_flags(TARGET, args, given) | scheduler_flags(TARGET, args, given, stages - 1)
    config, flags = read_model(TARGET, args, given, flags | {"disable_overlap_schedule": True})
    _check_model(config, args.model_path)
    if stages > config.num_hidden_layers:
        raise LaunchError(f"--pp-size {stages} is more than the {config.num_hidden_layers} layers of {args.model_path}")
    with as_launch_error("cannot split the layers"):
        bounds = [layers_of_stage(config.num_hidden_layers, stage, stages) for stage in range(stages)]
    if config.is_hybrid_swa and not all(_has_both_kinds(config, range(*each)) for each in bounds):
        flags["disable_hybrid_swa_memory"] = True  # all stages need pools of one kind, to make the same decisions
    adapter, shape = _plan_adapter(args, config, bounds[0][1])
    predictor = plan_predictor(args, config, bounds[0][1])

    # Every rank is given the room that the fullest needs.
    share = max(end - start for start, end in bounds) / config.num_hidden_layers
    sizes = footprint(config, flags, given.get("max_total_tokens"), tp_size, share)
    if not flags["disable_hybrid_swa_memory"]:
        sizes = replace(sizes, token_bytes=round(PlannedModel(TARGET, config, flags, tp_size, 1).slot_bytes * share))
    if adapter and shape:
        sizes = replace(
            sizes,
            weight_bytes=sizes.weight_bytes + (adapter / WEIGHTS).stat().st_size,
            token_bytes=sizes.token_bytes + 4 * shape.memory_width + 8,  # and the token's id
        )
    if 0 < len(visible) < ranks[TARGET]:
        raise LaunchError(f"--pp-size and --tp-size need {ranks[TARGET]} GPUs, but {len(visible)} are visible")
    placements = place_workers(args, len(visible), ranks)
    rooms = [gpu_room(gpu, args.mem_fraction_static) for gpu in range(len(visible))]
    budget = settle_budget(given, placements, {TARGET: sizes}, host_room(args, given), rooms, arena_tokens=0)
    if (tokens := budget.pool_tokens[TARGET]) < MIN_TOKENS:
        raise LaunchError(f"--max-total-tokens must be at least {MIN_TOKENS}")

    tokens -= tokens % flags["page_size"]
    max_running = min(given.get("max_running_requests") or MAX_RUNNING_REQUESTS, tokens // 2)
    max_batch = min(args.nebula_target_batch or _MAX_ROWS[args.device], max_running)
    flags = {"cuda_graph_max_bs_decode": max_batch, "context_length": config.context_len} | flags
    flags |= {"pp_size": stages, "tp_size": tp_size, "nnodes": server_args.nnodes, "node_rank": server_args.node_rank}
    flags |= {
        "max_total_tokens": tokens,
        "max_running_requests": max_running,
        "pp_max_micro_batch_size": max_running,  # all running requests are one batch to SGLang
        "chunked_prefill_size": args.chunked_prefill_size,
        "mem_fraction_static": 0.99,  # the budget has set memory aside already
    }
    policy = PipelinePolicy(
        depth=stages - 1,
        stages=stages,
        drop_share=args.spexis_drop_share,
        adapter=adapter,
        needs_head=not (shape and shape.copying),
        prefill_chunk=prefill_chunk(args),
        length_aware=args.nebula_length_aware == "on",
    )
    shared = {flag_name(name): value for name, value in flags.items() if name not in _OF_ONE_NODE} | {
        "--spexis-drop-share": policy.drop_share,
        "--nebula-length-aware": args.nebula_length_aware,
        "--nebula-length-predictor": predictor and predictor.precisions,
        "the split of the layers": bounds,
        "the model": (config.hf_config.model_type, config.hidden_size, config.vocab_size),
        _RESERVE: os.environ.get(_RESERVE),
    }
    plan = StagePlan(
        function="sglang_nebula.spexis.main:run",
        server_args=flags,
        ranks=stages * tp_size,
        weight_bytes=sizes.weight_bytes,
        token_bytes=sizes.token_bytes,
        pool_bytes=tokens * sizes.token_bytes,
        pool_tokens=tokens,
        spare_pages=0,
        max_length=longest_request(flags, tokens, stages - 1, "--max-total-tokens"),
        max_batch=max_batch,
        batch_limit=max_batch,
        costs=None,
    )
    return Deployment(
        function=f"sglang_nebula.spexis.{'nodes:run_node' if server_args.node_rank else 'fleet:run_router'}",
        policy=policy,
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
        nodes=_plan_nodes(server_args, shared) if server_args.nnodes > 1 else None,
    )


def _check_model(config: Any, path: str) -> None:
    obstacles = {
        "a wrong guess would spoil its recurrent state": lambda: is_recurrent(config),
        "SGLang cannot split it into stages": lambda: not can_be_split(config),
        "it takes more than text": lambda: config.is_multimodal,
    }
    if obstacle := next((reason for reason, applies in obstacles.items() if applies()), None):
        raise LaunchError(f"{path} is not supported with --spec-mode spexis: {obstacle}")


def _has_both_kinds(config: Any, layers: range) -> bool:
    return all(set(layers) & set(each) for each in (config.full_attention_layer_ids, config.swa_attention_layer_ids))


def _plan_nodes(server_args: Any, shared: dict[str, object]) -> Nodes:
    name, _, port = server_args.dist_init_addr.removeprefix("tcp://").rpartition(":")
    if not (name and port.isdecimal() and 0 < int(port) < 1 << 16):
        raise LaunchError(f"--dist-init-addr must be node 0's host:port, not {server_args.dist_init_addr!r}")
    with as_launch_error(f"--dist-init-addr: {name} has no IPv4 address"):
        host = socket.gethostbyname(name)
    if not (server_args.node_rank or interface_with(host)):
        raise LaunchError(f"--dist-init-addr must be an address of node 0, and this machine does not have {host}")
    settings = {each: str(value) for each, value in shared.items() if value is not None}
    return Nodes(server_args.nnodes, server_args.node_rank, host, int(port), settings)


def _plan_adapter(args: Any, config: Any, exit_layer: int) -> tuple[Path | None, AdapterShape | None]:
    if args.spexis_adapter is None:
        return None, None
    with blaming("--spexis-adapter"):
        folder = Path(args.spexis_adapter).absolute()
        stored = read_config(folder, AdapterConfig)
        check_head(folder, stored.base, config, exit_layer)
    return folder, stored.shape
